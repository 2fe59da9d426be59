"""Plant faults in real models, and count how often `first_divergence` names the faulty module.

Each fault goes into the first, a middle and the last layer of a port that uses sdpa attention. The
reference is the float32 model with eager attention. The three models take 700 MB to download.

    pip install '.[examples]'
    python examples/planted_faults.py [MODEL ...]
"""

import argparse
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn import functional
from transformers import AutoModel, AutoTokenizer

import akg_compare as ac

# In each layer: the activation function, a layer norm, and a projection with a square weight.
MODELS = {
    "sentence-transformers/all-MiniLM-L6-v2": (
        "encoder.layer.{}.intermediate.intermediate_act_fn",
        "encoder.layer.{}.attention.output.LayerNorm",
        "encoder.layer.{}.attention.output.dense",
    ),
    "distilbert/distilbert-base-uncased": (
        "transformer.layer.{}.ffn.activation",
        "transformer.layer.{}.sa_layer_norm",
        "transformer.layer.{}.attention.out_lin",
    ),
    "distilbert/distilgpt2": ("h.{}.mlp.act", "h.{}.ln_1", "h.{}.attn.c_proj"),
}
ACTIVATION, NORM, PROJECTION = range(3)
LAYERS = (0, 3, 5)
DTYPES = ("float32", "float16", "bfloat16")
TEXTS = (
    "The port ran twice as fast, but nobody could say why its answers had changed.",
    "def f(x): return x ** 2 + 1  # 1234 5678",
    "Hi",
)


def other_gelu(module: Any, x: Any, y: Any) -> Any:
    is_tanh = type(module).__name__ == "NewGELUActivation"
    return functional.gelu(x, approximate="none" if is_tanh else "tanh")


def other_eps(module: Any, x: Any, y: Any) -> Any:
    eps = 1e-12 if module.eps == 1e-5 else 1e-5
    return functional.layer_norm(x, module.normalized_shape, module.weight, module.bias, eps)


def transposed(module: Any, x: Any, y: Any) -> Any:
    # GPT-2 stores its weights the other way round.
    weight = module.weight if isinstance(module, torch.nn.Linear) else module.weight.T
    return x @ weight + module.bias


def setting(index: Any, value: float) -> Callable[..., Any]:
    def fault(module: Any, x: Any, y: Any) -> Any:
        y[index] = value
        return y

    return fault


# Where each fault goes, and the wrong output, from the module, its input and the right output.
FAULTS: dict[str, tuple[int, Callable[..., Any]]] = {
    "ReLU for GELU": (ACTIVATION, lambda module, x, y: x.relu()),
    "GELU with tanh for erf, or the reverse": (ACTIVATION, other_gelu),
    "norm's eps 1e-5 for 1e-12, or the reverse": (NORM, other_eps),
    "transposed weight": (PROJECTION, transposed),
    "dropped bias": (PROJECTION, lambda module, x, y: y - module.bias),
    "scale off by 10%": (PROJECTION, lambda module, x, y: y * 1.1),
    "one channel is 0": (PROJECTION, setting((..., -1), 0)),
    "last 8 values of the last token are 0": (PROJECTION, setting((0, -1, slice(-8, None)), 0)),
    "one NaN": (PROJECTION, setting((0, 0, 0), torch.nan)),
}


def activations_of(model: Any, batch: Any) -> ac.Recording:
    with torch.no_grad(), ac.record(model) as activations:
        model(**batch)
    return activations


def trials(name: str) -> Iterator[tuple[str, str, str | None, str | None]]:
    """Yield the fault, the dtype, the module that should be named, and the one that is."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    batches = [tokenizer(text, return_tensors="pt") for text in TEXTS]
    reference = AutoModel.from_pretrained(name, attn_implementation="eager", dtype="float32")
    expected = [activations_of(reference, batch) for batch in batches]
    for dtype in DTYPES:
        port = AutoModel.from_pretrained(name, attn_implementation="sdpa", dtype=dtype)
        for batch, wanted in zip(batches, expected, strict=True):
            result = ac.diff_all(activations_of(port, batch), wanted)
            yield "no fault", dtype, None, result.first_divergence
        for title, (kind, fault) in FAULTS.items():
            for faulty in map(MODELS[name][kind].format, LAYERS):
                with port.get_submodule(faulty).register_forward_hook(
                    lambda module, inputs, output, fault=fault: fault(module, inputs[0], output)
                ):
                    actual = activations_of(port, batches[0])
                yield title, dtype, faulty, ac.diff_all(actual, expected[0]).first_divergence


def main() -> None:
    parser = argparse.ArgumentParser(description="Count the planted faults that are found.")
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"any of {', '.join(MODELS)}")
    names = parser.parse_args().models or list(MODELS)
    if unknown := set(names) - MODELS.keys():
        parser.error(f"{unknown.pop()} is not one of {', '.join(MODELS)}")
    cells: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for name in names:
        for title, dtype, faulty, named in trials(name):
            cells[title, dtype]["right" if named == faulty else "other" if named else "none"] += 1
    print(f"| Fault | {' | '.join(DTYPES)} |\n|---|---|---|---|")
    for title in ("no fault", *FAULTS):
        texts = [
            f"{cell['right']} of {cell.total()}" + f" ({cell['other']} other)" * bool(cell["other"])
            for cell in (cells[title, dtype] for dtype in DTYPES)
        ]
        print(f"| {title} | {' | '.join(texts)} |")


if __name__ == "__main__":
    main()
