"""Prints what the tests need, with each library at its oldest release or free to be the newest."""

import argparse
import configparser
import re
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
_EXTRAS = ("dask", "formats", "jax", "onnxruntime", "tables", "toolchain", "torch")


def declared() -> dict[str, list[str]]:
    """Return the requirements of each extra, of `install` and of `build`."""
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg")
    texts = {"install": config["options"]["install_requires"], **config["options.extras_require"]}
    build = tomllib.loads((ROOT / "pyproject.toml").read_text())["build-system"]["requires"]
    return {"build": build} | {name: text.split() for name, text in texts.items()}


def requirements(age: str) -> list[str]:
    groups = declared()
    own = [each for name in ("build", "install", *_EXTRAS) for each in groups[name]]
    if age == "oldest":
        own = [each.replace(">=", "==") for each in own]
    # torch pins CUDA's packages, and `test` pins torch.
    unpinned = [re.split("[<=>]", each)[0] for each in groups["cuda"] + groups["test"]]
    return sorted({*own, *unpinned})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("age", choices=["oldest", "newest"])
    print(*requirements(parser.parse_args().age), sep="\n")
