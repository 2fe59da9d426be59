"""What a file looks like by its first bytes, for the error when its name says otherwise."""

import re

from akg_compare.errors import FormatError
from akg_compare.verify.formats.file_names import READERS
from akg_compare.verify.formats.source import SourceFile

_BYTES = 512
_ZIP = rb"PK\x03\x04.{26}"  # The name of the first member follows.
_DOWNLOAD = "a download may have failed, so fetch it again"
NAME_THE_FOLDER = "name the folder that holds its .metadata and .distcp files, as they were saved"
_LOAD = "load it with torch.export.load, and save its state_dict with torch.save"
_PICKLE = "load it, and pickle it again with the default protocol"
_UNPACK = "unpack it first"
# The first that matches: a pattern, what it is, and its extension or else the way out.
_LOOKS = (
    (rb"GGUF", "a GGUF file", ".gguf"),
    (rb"\x89HDF\r\n\x1a\n", "an HDF5 file", ".h5"),
    (rb"MATLAB 7\.3", "an HDF5 file from MATLAB", ".h5"),
    (rb"\x93NUMPY", "a .npy file", ".npy"),
    (rb".{4}\0{4}\{\s*[\"}]", "a safetensors file", ".safetensors"),
    (
        _ZIP + rb"[^\0]*?/(archive_format|data/(weights|constants)/)",
        "a torch.export archive",
        _LOAD,
    ),
    (_ZIP + rb"[^\0]*?/(data\.pkl|data/\d|version)", "a torch file", ".pt"),
    (_ZIP + rb"[^\0]*?\.npy", "a .npz file", ".npz"),
    (_ZIP + rb"(metadata\.json|model\.weights\.h5)", "a Keras archive", ".keras"),
    (rb"\x80.{1,16}torch\.distributed\.checkpoint\.metadata", "a checkpoint's index", ".metadata"),
    (rb"\x80[\x02-\x05]", "a torch file or another pickle", ".pt"),
    (rb"\([dl]p[01]\n|[}\]]q[\0\1]|c[\w.]+\n\w+\n[pq]", "a pickle of protocol 0 or 1", _PICKLE),
    (rb"\x08[\x03-\x1f][\x12\x1a\x22\x28\x32\x3a]", "an ONNX file", ".onnx"),
    (rb"lmgg|fmgg|tjgg", "a GGML file", "convert it to GGUF"),
    (rb".{4}TFL3", "a TensorFlow Lite file", "compare the weights that it was made from"),
    (rb"\x1f\x8b\x08|BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd", "a compressed file", _UNPACK),
    (rb".{257}ustar", "a tar archive", _UNPACK),
    (rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|!--)", "an HTML page", _DOWNLOAD),
    (rb"(\xef\xbb\xbf)?\s*<(\?xml|Error)", "an XML document", _DOWNLOAD),
    (rb"\s*\{\s*\"(error|message|detail)\"", "a server's error message", _DOWNLOAD),
    (rb"\s*\{\s*\"(metadata|weight_map)\"", "the index of a sharded model", ".json"),
)
# Suffixes that share a reader but not their first bytes.
_KINDS = READERS | {".keras": "keras", ".json": "index"}


def mislabelled(source: SourceFile, suffix: str | None) -> FormatError | None:
    """Return an error if a file looks like something other than what its suffix stands for."""
    if source.path.suffix.lower() == ".distcp":
        return source.error(f"is one part of a torch.distributed.checkpoint; {NAME_THE_FOLDER}")
    start = source.read(0, _BYTES)
    for pattern, what, fix in _LOOKS:
        if re.match(pattern, start, re.DOTALL):
            if suffix and _KINDS[suffix] == _KINDS.get(fix):
                return None
            named = f"ends in {suffix}" if suffix else "has no known extension"
            fix = f"give it the extension {fix}" if fix in _KINDS else fix
            return source.error(f"{named} but looks like {what}; {fix}")
    return None
