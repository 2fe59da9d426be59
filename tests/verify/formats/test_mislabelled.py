"""A file under another format's extension says what it looks like."""

import gzip
import io
import json
import pickle
import re
import shutil
import tarfile
import zipfile

import numpy as np
import pytest
import safetensors.numpy

import akg_compare as ac
from akg_compare.verify.formats import registry
from tests.verify.formats.test_files import CUBE, assert_holds, assert_refused, safetensors_bytes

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


def hdf5(path, start=b""):
    with h5py.File(path, "w", userblock_size=512 * bool(start)) as file:
        file["w"] = CUBE
    with path.open("r+b") as file:
        file.write(start)


def keras(path):
    hdf5(path)
    weights = path.read_bytes()
    with zipfile.ZipFile(path, "w") as file:
        file.writestr("metadata.json", "{}")
        file.writestr("model.weights.h5", weights)


def gguf(path):
    writer = pytest.importorskip("gguf").GGUFWriter(path, "test")
    writer.add_tensor("w", CUBE)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def graph(path):
    weights = [onnx.numpy_helper.from_array(CUBE, "w")]
    model = onnx.helper.make_model(onnx.helper.make_graph([], "g", [], [], weights))
    path.write_bytes(model.SerializeToString())


def index(path):
    path.with_name("1.safetensors").write_bytes(SAFETENSORS)
    path.write_text(json.dumps({"weight_map": {"w": "1.safetensors"}}))


def torch_file(path, **options):
    torch = pytest.importorskip("torch")
    path.write_bytes(written(lambda n: torch.save({"w": torch.tensor(CUBE)}, n, **options)))


def distributed(path):
    torch = pytest.importorskip("torch")
    dcp = pytest.importorskip("torch.distributed.checkpoint")
    dcp.save({"w": torch.tensor(CUBE)}, checkpoint_id=path.parent, no_dist=True)
    path.with_name(".metadata").rename(path)


def exported(path):
    torch = pytest.importorskip("torch")
    model = torch.nn.PReLU()
    model.weight.data = torch.tensor(CUBE)
    model.forward = lambda x: x + model.weight
    path.write_bytes(
        written(lambda n: torch.export.save(torch.export.export(model, (torch.ones(1),)), n))
    )


def tar(path):
    (weights := path.with_name("packed.safetensors")).write_bytes(SAFETENSORS)
    with tarfile.open(path, "w") as file:
        file.add(weights, weights.name)
    weights.unlink()


def holding(content):
    return lambda path: path.write_bytes(content)


# How to make each kind of file that an error may name.
MAKERS = [
    ("a GGUF file", gguf),
    ("an HDF5 file", hdf5),
    ("an HDF5 file from MATLAB", lambda path: hdf5(path, b"MATLAB 7.3 MAT-file")),
    ("a .npy file", holding(written(lambda stream: np.save(stream, CUBE)))),
    ("a safetensors file", holding(SAFETENSORS)),
    ("a torch file", torch_file),
    ("a .npz file", holding(written(lambda stream: np.savez(stream, w=CUBE)))),
    ("a Keras archive", keras),
    ("a checkpoint's index", distributed),
    ("a torch file or another pickle", holding(pickle.dumps({"w": CUBE}))),
    (
        "a torch file or another pickle",
        lambda n: torch_file(n, _use_new_zipfile_serialization=False),
    ),
    ("a pickle of protocol 0 or 1", holding(pickle.dumps({"w": CUBE}, 0))),
    ("a pickle of protocol 0 or 1", holding(pickle.dumps(CUBE, 1))),
    ("a torch.export archive", exported),
    ("an ONNX file", graph),
    ("the index of a sharded model", index),
    ("a compressed file", holding(gzip.compress(SAFETENSORS))),
    ("a tar archive", tar),
    ("a GGML file", holding(b"tjgg" + bytes(40))),
    ("a TensorFlow Lite file", holding(b"\x1c\0\0\0TFL3" + bytes(40))),
    ("an HTML page", holding(b"<html>Sign in</html>")),
    ("an XML document", holding(b"<?xml version='1.0'?><Error/>")),
    ("a server's error message", holding(b'{"error": "expired"}')),
]


def follow(fix, path):
    """Do as an error says, and return the path to name next."""
    if suffix := re.fullmatch(r"give it the extension (\S+)", fix):
        return path.rename(path.with_suffix(suffix[1]))
    result = path.with_name("packed.safetensors")
    if fix == "unpack it first" and tarfile.is_tarfile(path):
        shutil.unpack_archive(path, path.parent, "tar", filter="data")
    elif fix == "unpack it first":
        result.write_bytes(gzip.decompress(path.read_bytes()))
    elif "pickle it again" in fix:
        (result := path.with_suffix(".pkl")).write_bytes(
            pickle.dumps(pickle.loads(path.read_bytes()))
        )
    elif "torch.export.load" in fix:
        torch = pytest.importorskip("torch")
        torch.save(
            torch.export.load(io.BytesIO(path.read_bytes())).state_dict,
            result := path.with_suffix(".pt"),
        )
    elif fix == "convert it to GGUF":
        gguf(result := path.with_suffix(".gguf"))
    else:
        assert re.search("fetch it again|the weights that it was made from", fix)
        result.write_bytes(SAFETENSORS)
    return result


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("what", "make"), MAKERS, ids=[what for what, _ in MAKERS])
def test_following_the_error_gets_the_file_read(tmp_path, what, make):
    assert {what for what, _ in MAKERS} == {
        what for each in registry.ADVICE.values() for what in each
    }
    make(path := tmp_path / "weights.dat")
    with pytest.raises(ac.FormatError, match=f"looks like {what};") as caught:
        ac.open_tensors(path)
    (array,) = ac.open_tensors(follow(str(caught.value).rpartition("; ")[2], path)).values()
    assert np.array_equal(array, CUBE)


def test_a_sound_file_that_starts_like_a_pickle(tmp_path):
    entries = {"w": {"dtype": "F32", "shape": CUBE.shape, "data_offsets": [0, CUBE.nbytes]}}
    length = len(safetensors_bytes(entries, b"")) - 8
    content = safetensors_bytes(entries, CUBE.tobytes(), padding=0x0280 - length)
    assert content.startswith(pickle.dumps(None, 2)[:2])
    (tmp_path / "a.safetensors").write_bytes(content)
    assert_holds(tmp_path / "a.safetensors", {"w": CUBE})
