"""What the name of a file in a model's folder says of the weights in it."""

import re
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

# Each suffix, and the X of its reader: `list_X` in `X_file.py`.
READERS = {
    ".npy": "npy",
    ".npz": "npz",
    ".safetensors": "safetensors",
    **dict.fromkeys((".pt", ".pth", ".bin", ".ckpt", ".pt.tar", ".pth.tar"), "torch"),
    ".gguf": "gguf",
    ".onnx": "onnx",
    **dict.fromkeys((".h5", ".hdf5", ".keras"), "hdf5"),
}
SUFFIXES = tuple(READERS)
_INDEX = ".index.json"
_FORMAT = (
    r"\.(?:onnx(?:[._]data)?|gguf|ggml|h5|hdf5|keras|pb|data-\d+-of-\d+|tflite|msgpack|ot|mlmodel"
    r"|pth?\.tar|pt[2el]|distcp|nemo|pdi?params|engine|pkl|pickle|joblib)|"
) + "|".join(map(re.escape, SUFFIXES))
_PRECISION = (
    r"[._-](?:b?f(?:p|loat)?(?:8|16|32|64)|q?u?int[48]|i?q[2-8](?:_[01klms])*|[48]bits?|quantized)"
    r"(?![^._-])"
)
# Each library's word for the main weights.
_MAIN = r"(?:diffusion_)?(?:pytorch_|tf_|flax_|rust_)?model|consolidated(?:\.\d+)?"
_FORM = re.compile(rf"{_PRECISION}|(?:{_FORMAT})(?=\.|$)|{_MAIN}")
_SHARDING = re.compile(r"[-_]\d+-of-\d+(?=\.)|\.index|\.json$")

WEIGHTS = re.compile(rf"(?:{_FORMAT}|\.index(?:\.\w+)?\.json)$", re.IGNORECASE)
# Earlier or upstream weights, hidden drafts, and trainer state.
ASIDE = re.compile(
    r"(?:^|/)(?:checkpoint-[^/]*/|original/|global_step\d+/|\.|"
    r"(?:optimizer|scheduler|scaler|sampler|training_args|rng_state|random_states)[_\d]*\.\w+$)"
)
# A conversion for another runtime, under any name, of the weights in the folder of group 1.
_EXPORT = re.compile(
    r"(|.*?/)(?:onnx/.*\.onnx.*|openvino[/_].*\.bin|coreml/.*|[^/]*\.mlpackage/.*|\d[^/]*\.tflite)"
)
# A folder often holds several files of weights. The first pattern that matches any wins.
_PREFERRED = (
    "model.safetensors.index.json",
    "model.safetensors",
    "*.safetensors.index.json",
    "diffusion_pytorch_model.safetensors",
    "*.safetensors",
    "pytorch_model.bin.index.json",
    "pytorch_model.bin",
    "*.index.json",
    "diffusion_pytorch_model.bin",
    "*",
)


def choose(files: Sequence[str]) -> str | None:
    """Return the one to read of a folder's files, or None if there is no clear choice."""
    plain = {file: re.sub(_PRECISION, "", _base(file)) for file in files if not _EXPORT.match(file)}
    plain = {file: name for file, name in plain.items() if name.endswith((*SUFFIXES, _INDEX))}
    for pattern in _PREFERRED:
        found = {name.removesuffix(_INDEX) for name in plain.values() if fnmatchcase(name, pattern)}
        if found:
            forms = [file for file, name in plain.items() if {name.removesuffix(_INDEX)} == found]
            # Full precision first; then the index, which may name more than the file beside it.
            forms.sort(key=lambda file: (plain[file] != _base(file), _INDEX not in plain[file]))
            return forms[0] if forms else None
    return None


def is_copy(file: str, chosen: Collection[str]) -> bool:
    """Whether a file is named as another format, precision or earlier step of a chosen one."""
    if export := _EXPORT.match(file):
        return export[1] in map(subfolder_of, chosen)
    if _base(file).startswith("checkpoint-"):
        return subfolder_of(file) in map(subfolder_of, chosen)
    weights, form = _identify(file)
    return any(weights == same and form != other for same, other in map(_identify, chosen))


def suffix_of(file: str) -> str | None:
    """Return the key in `READERS` that a name ends in, in either case."""
    return next((suffix for suffix in READERS if file.lower().endswith(suffix)), None)


def subfolder_of(file: str) -> str:
    """Return a relative path up to and with its last slash."""
    return file[: file.rfind("/") + 1]


def _base(file: str) -> str:
    return file.rpartition("/")[2].lower()


def _identify(file: str) -> tuple[str, set[str]]:
    """Split a name into which weights it holds, and the words that say in what form."""
    whole = _SHARDING.sub("", _base(file))
    return subfolder_of(file) + _FORM.sub("", whole), set(_FORM.findall(whole))
