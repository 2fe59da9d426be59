"""A file under another format's extension says what it looks like."""

import gzip
import io
import json
import pickle
import zipfile

import numpy as np
import pytest
import safetensors.numpy

from tests.formats.test_files import CUBE, assert_holds, assert_refused, safetensors_bytes

h5py, onnx = pytest.importorskip("h5py"), pytest.importorskip("onnx")


def written(save):
    save(stream := io.BytesIO())
    return stream.getvalue()


def archive(member):
    def save(stream):
        with zipfile.ZipFile(stream, "w") as file:
            file.writestr(member, "{}")

    return written(save)


HDF5 = written(lambda stream: h5py.File(stream, "w").close())
ONNX = onnx.helper.make_model(onnx.helper.make_graph([], "g", [], [])).SerializeToString()
SAFETENSORS = safetensors.numpy.save({"w": CUBE})


@pytest.mark.parametrize(
    ("content", "name", "cause"),
    [
        (b"GGUF\3\0\0\0" + bytes(16), "a.bin", "a GGUF file; give it the extension .gguf"),
        (SAFETENSORS, "a.pt", "ends in .pt but looks like a safetensors"),
        (SAFETENSORS, "a.npy", "a safetensors file"),
        (SAFETENSORS, "a.json", "a safetensors file"),
        (SAFETENSORS, "blob", "no known extension but looks like a safetensors"),
        (HDF5, "a.onnx", "an HDF5 file"),
        (ONNX, "a.h5", "an ONNX file"),
        (written(lambda stream: np.save(stream, CUBE)), "a.npz", "a .npy file"),
        (written(lambda stream: np.savez(stream, CUBE)), "a.npy", "a .npz file"),
        (archive("archive/data.pkl"), "a.npz", "a torch file"),
        (archive("metadata.json"), "a.h5", "a Keras archive"),
        (pickle.dumps({}), "a.safetensors", "pickle"),
        (gzip.compress(SAFETENSORS, mtime=0), "a.safetensors", "unpack it"),
        (b"\n<!DOCTYPE html>", "a.onnx", "an HTML page"),
        (json.dumps({"error": "No such file"}).encode(), "a.safetensors", "error message"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_it_looks_like(tmp_path, content, name, cause):
    (tmp_path / name).write_bytes(content)
    assert_refused(tmp_path / name, cause)


def test_a_sound_file_that_starts_like_a_pickle(tmp_path):
    entries = {"w": {"dtype": "F32", "shape": CUBE.shape, "data_offsets": [0, CUBE.nbytes]}}
    length = len(safetensors_bytes(entries, b"")) - 8
    content = safetensors_bytes(entries, CUBE.tobytes(), padding=0x0280 - length)
    assert content.startswith(pickle.dumps(None, 2)[:2])
    (tmp_path / "a.safetensors").write_bytes(content)
    assert_holds(tmp_path / "a.safetensors", {"w": CUBE})
