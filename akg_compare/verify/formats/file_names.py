"""What the name of a file in a model's folder says of the weights in it."""

import re
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

from akg_compare.verify.formats.registry import SUFFIXES

# The index of a torch.distributed.checkpoint, or of one rank's part. Others use the suffix too.
DCP_INDEX = re.compile(r"(?:^|/)(?:__\d+)?\.metadata$")
_INDEX = ".index.json"
# Formats that a model is converted to. They are read only where there is no other, in this order.
_CONVERTED = (
    (".gguf",),
    (".onnx",),
    (".h5", ".hdf5", ".keras", ".h5.index.json", ".weights.json"),
    (".pkl", ".pickle"),
)
LAST_RESORT = tuple(suffix for suffixes in _CONVERTED for suffix in suffixes)
_FORMAT = (
    r"\.(?:onnx(?:[._]data(?:_\d+)?)?|ggml|weights\.h5|pb|data-\d+-of-\d+|tflite|msgpack|ot"
    r"|mlmodel|pth?\.tar|pt[2el]|distcp|nemo|pdi?params|engine|pkl|pickle|joblib"
    r"|th|tar|ort|sft|params|pdema|weights|wts|t7|caffemodel|mat|hdf|he5|jit|torchscript|mar|dill"
    r"|llamafile|uqff|tensors|plan|trt|mnn|rknn|dlc|ubj|cbm|skops)|"
) + "|".join(map(re.escape, SUFFIXES))
_PACKING = r"\.(?:gz|bz2|xz|lzma|lz4|zstd?|zip|7z|tar|tgz)"
_PRECISION = (
    r"[._-](?:b?f(?:p|loat)?(?:8|16|32|64)|q?u?int[48]|i?q[2-8](?:_[01klms])*|[48]bits?|quantized)"
    r"(?![^._-])"
)
# GGUF's and ONNX Runtime's further words for a precision, or for a graph made for one machine.
_VARIANT = (
    r"[._-](?:(?:ud-)?[it]?q[1-8](?:_(?:[01458klms]|nl|x+[sl]))*(?:f16)?|(?:mx|nv)fp4(?:_moe)?|bnb4"
    r"|o[1-4]|arm64|avx\d*(?:_vnni)?)(?![^._-])(?=.*\.(?:gguf|onnx))"
    f"|{_PRECISION}"
)
# Each library's word for the main weights.
_MAIN = r"(?:diffusion_)?(?:pytorch_|tf_|flax_|rust_)?model|consolidated(?:\.\d+)?"
_FORM = re.compile(rf"{_VARIANT}|(?:{_FORMAT}|{_PACKING})(?=\.|$)|{_MAIN}")
_SHARDING = re.compile(r"[-_]\d+-of-\d+(?=\.)|\.index|\.weights(?=\.json$)|\.json$")

WEIGHTS = re.compile(
    rf"(?:(?:{_FORMAT}|\.ckpt-\d+|(?:model|weights|checkpoint).*{_PACKING})(?:{_PACKING})*"
    r"|\.(?:index(?:\.\w+)?|weights)\.json)$"
    f"|{DCP_INDEX.pattern}",
    re.IGNORECASE,
)
_NOTES = (
    r"(?:tokeni[sz]er|vocab|vocabulary|merges|spiece|sentencepiece|bpe|config|cfg|args|hparams"
    r"|hyperparameters|settings|options|metadata|labels|logs?|events|history|metrics|results|notes"
    r"|trainer|trainer_state)"
)
_ASIDE = (
    # Earlier or upstream weights, and hidden drafts.
    r"checkpoint-[^/]*/|original/|global_step\d+/|\.(?!metadata$)",
    # Trainer state. A sampler or a scaler in another format is a network.
    r"(?:optimizer|scheduler|training_args|rng_state|random_states)[_\d]*\.\w+$",
    r"(?:scaler|sampler)[_\d]*\.(?:pth?|bin|pkl)$",
    # What is named as no weights. The likelier its format is to hold some, the less may be added.
    rf"{_NOTES}[_\d]*\.(?:pth?|bin|np[yz])$",
    rf"(?:(?:[^/]*[._-])?{_NOTES}[_\d]*"
    rf"|(?:{_NOTES}[._-]|logs?/)(?![^/]*(?:model|weight|param|head|embed|coder|best))[^/]*)"
    rf"\.(?:pkl|pickle|dill|joblib|pb|msgpack|mat|tar|zip)(?:{_PACKING})*$",
)
ASIDE = re.compile(rf"(?:^|/)(?:{'|'.join(_ASIDE)})", re.IGNORECASE)
# Weights that are added to a model's own, as PEFT, diffusers and MLX name them.
ADAPTER = re.compile(r"(?:^|/)(?:adapter_model|pytorch_lora_weights|adapters)[.-][^/]*$")
# A GGUF model's projector for images, and the parts that a first file or an index leads to.
_NOT_MAIN = re.compile(r"mmproj.*\.gguf|-(?!0*1-)\d+-of-\d+\.gguf|-of-\d+\.h5|_\d{5}\.weights\.h5")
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
    if len(indexes := [*filter(DCP_INDEX.search, files)]) == 1:
        return indexes[0]
    plain = {file: re.sub(_PRECISION, "", _base(file)) for file in files if not _EXPORT.match(file)}
    plain = {file: name for file, name in plain.items() if name.endswith((*SUFFIXES, _INDEX))}
    plain = {file: name for file, name in plain.items() if not name.endswith(LAST_RESORT)}
    for pattern in _PREFERRED:
        found = {name.removesuffix(_INDEX) for name in plain.values() if fnmatchcase(name, pattern)}
        if found:
            forms = [file for file, name in plain.items() if {name.removesuffix(_INDEX)} == found]
            # Full precision first; then the index, which may name more than the file beside it.
            forms.sort(key=lambda file: (plain[file] != _base(file), _INDEX not in plain[file]))
            return forms[0] if forms else None
    main = [file for file in files if not _NOT_MAIN.search(_base(file))]
    for suffixes in _CONVERTED:
        if forms := [file for file in main if _base(file).endswith(suffixes)]:
            return _most_precise([file for file in forms if not _EXPORT.match(file)] or forms)
    return None


def _most_precise(files: list[str]) -> str | None:
    """Choose among the forms of one converted model. No quantisation is preferred to another."""
    if len({_identify(file)[0] for file in files}) > 1:
        return None
    for pattern in "", r".f(p|loat)?32", r".b?f(p|loat)?16", ".*":
        words = {file: "".join(re.findall(_VARIANT, _base(file))) for file in files}
        if found := [file for file in files if re.fullmatch(pattern, words[file])]:
            is_tie = len(found) > 1 and pattern == ".*"
            return None if is_tie else found[0]
    return None


def is_copy(file: str, chosen: Collection[str]) -> bool:
    """Whether a file is named as another format, precision or earlier step of a chosen one."""
    # Beside a chosen export, another under a name of its own is another part of the model.
    # So it is beside weights that are ONNX themselves.
    sources = [each for each in chosen if not (".onnx" in _base(each) and ".onnx" in _base(file))]
    originals = [subfolder_of(each) for each in sources if not _EXPORT.match(each)]
    if (export := _EXPORT.match(file)) and export[1] in originals:
        return True
    if _base(file).startswith("checkpoint-"):
        return subfolder_of(file) in map(subfolder_of, chosen)
    weights, form = _identify(file)
    return any(
        weights == same and (form != other or subfolder_of(file) != subfolder_of(each))
        for each in chosen
        for same, other in [_identify(each)]
    )


def is_main(name: str) -> bool:
    """Whether a file is named as a whole model's weights or as an index, in any form."""
    return name.lower().endswith(".json") or not (_identify(name)[0] or "-of-" in name)


def subfolder_of(file: str) -> str:
    """Return a relative path up to and with its last slash."""
    return file[: file.rfind("/") + 1]


def owner_of(file: str) -> str:
    """Return the subfolder whose weights a file holds. For an export, that is further out."""
    export = _EXPORT.match(file)
    return export[1] if export else subfolder_of(file)


def _base(file: str) -> str:
    return file.rpartition("/")[2].lower()


def _identify(file: str) -> tuple[str, set[str]]:
    """Split a name into which weights it holds, and the words that say in what form."""
    whole = _SHARDING.sub("", _base(file))
    return owner_of(file) + _FORM.sub("", whole), set(_FORM.findall(whole))
