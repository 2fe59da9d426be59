"""The table of file formats. To add a format, write its reader and add its row to `FORMATS`."""

import re
from typing import NamedTuple


class Format(NamedTuple):
    """A file's suffix chooses its format. Its first bytes only explain why the reader failed."""

    suffixes: tuple[str, ...]
    # A function from a `SourceFile` to a `Listing`, as "module:name" in this package. It is
    # imported on demand, since start-up is most of the time that a small diff takes.
    reader: str
    # What to call such a file, and the pattern of its first bytes.
    signatures: dict[str, bytes]
    # The optional package that the reader imports.
    library: str | None = None


SIGNATURE_BYTES = 512
NAME_THE_FOLDER = "name the folder that holds its .metadata and .distcp files, as they were saved"
_ZIP = rb"PK\x03\x04.{26}"  # The name of the first member follows.
_EXPORTED = rb"[^\0]*?/(archive_format|data/(weights|constants)/)"

# The first signature that matches wins.
FORMATS = (
    Format((".npy",), "numpy.npy:list_npy", {"a .npy file": rb"\x93NUMPY"}),
    Format((".npz",), "numpy.npz:list_npz", {"a .npz file": _ZIP + rb"[^\0]*?\.npy(?!/)"}),
    Format(
        (".safetensors",),
        "safetensors:list_safetensors",
        {"a safetensors file": rb".{4}\0{4}\{\s*[\"}]"},
    ),
    Format(
        (".metadata",),
        "torch.distributed:list_dcp",
        {"a checkpoint's index": rb"\x80.{1,16}torch\.distributed\.checkpoint\.metadata"},
    ),
    Format(
        (".pt", ".pth", ".bin", ".ckpt", ".pt.tar", ".pth.tar", ".pkl", ".pickle"),
        "torch.reader:list_torch",
        {
            "a torch file": _ZIP + rb"(?!%b)[^\0]*?/(data\.pkl|data/\d|version)" % _EXPORTED,
            "a torch file or another pickle": rb"\x80[\x02-\x05]",
        },
    ),
    Format((".gguf",), "gguf.reader:list_gguf", {"a GGUF file": rb"GGUF"}, "gguf"),
    Format(
        (".onnx",),
        "onnx.reader:list_onnx",
        {"an ONNX file": rb"\x08[\x03-\x1f][\x12\x1a\x22\x28\x32\x3a]"},
        "onnx",
    ),
    Format(
        (".h5", ".hdf5"),
        "hdf5.reader:list_hdf5",
        {"an HDF5 file": rb"\x89HDF\r\n\x1a\n", "an HDF5 file from MATLAB": rb"MATLAB 7\.3"},
        "h5py",
    ),
    Format(
        (".keras",),
        "hdf5.reader:list_hdf5",
        {"a Keras archive": _ZIP + rb"(metadata\.json|model\.weights\.h5)"},
        "h5py",
    ),
)
# It names files of the formats above, and `checkpoint` reads it.
INDEX = Format(
    (".json",), "", {"the index of a sharded model": rb"\s*\{\s*\"(metadata|weight_map)\""}
)
SUFFIXES = tuple(suffix for row in FORMATS for suffix in row.suffixes if suffix != ".metadata")

# The signatures of what has no reader, under what the user should do.
_UNSUPPORTED = {
    "load it with torch.export.load, and save its state_dict with torch.save": {
        "a torch.export archive": _ZIP + _EXPORTED
    },
    "load it, and pickle it again with the default protocol": {
        "a pickle of protocol 0 or 1": rb"\([dl]p[01]\n|[}\]]q[\0\1]|c[\w.]+\n\w+\n[pq]"
    },
    "convert it to GGUF": {"a GGML file": rb"lmgg|fmgg|tjgg"},
    "compare the weights that it was made from": {"a TensorFlow Lite file": rb".{4}TFL3"},
    "unpack it first": {
        "a compressed file": rb"\x1f\x8b\x08|BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd",
        "a tar archive": rb".{257}ustar",
    },
    "a download may have failed, so fetch it again": {
        "an HTML page": rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|!--)",
        "an XML document": rb"(\xef\xbb\xbf)?\s*<(\?xml|Error)",
        "a server's error message": rb"\s*\{\s*\"(error|message|detail)\"",
    },
}
ADVICE = {f"give it the extension {row.suffixes[0]}": row.signatures for row in (*FORMATS, INDEX)}
ADVICE |= _UNSUPPORTED


def format_of(file: str) -> Format | None:
    """Return the format whose suffix a name ends in, in either case."""
    return next((row for row in FORMATS if file.lower().endswith(row.suffixes)), None)


def mislabelled(file: str, start: bytes, expected: Format | None) -> str | None:
    """Say what a file that starts with these bytes looks like, unless that is as expected."""
    if (file := file.lower()).endswith(".distcp"):
        return f"is one part of a torch.distributed.checkpoint; {NAME_THE_FOLDER}"
    suffix = expected and next(filter(file.endswith, expected.suffixes))
    named = f"ends in {suffix}" if suffix else "has no known extension"
    for fix, signatures in ADVICE.items():
        for what, pattern in signatures.items():
            if re.match(pattern, start, re.DOTALL):
                is_expected = expected and what in expected.signatures
                return None if is_expected else f"{named} but looks like {what}; {fix}"
    return None
