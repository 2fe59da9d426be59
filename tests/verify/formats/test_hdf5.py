"""HDF5 files as h5py writes them, and in the layouts of Keras."""

import json
import os
import signal
import sys
import zipfile

import numpy as np
import pytest

import akg_compare as ac
from akg_compare.runtime import worker
from akg_compare.verify.formats.checkpoint import open_checkpoint
from akg_compare.verify.formats.tensors import MappedTensor
from tests.verify.formats.test_files import CUBE, LAYOUTS, NARROW, PLAIN, assert_refused, gather

h5py = pytest.importorskip("h5py")
ARRAYS = PLAIN | LAYOUTS | {"half": CUBE.astype("f2")}
PACKED = {"chunks": True, "compression": "gzip", "shuffle": True, "fletcher32": True}


def write(path, arrays, file_options=(), **options):
    with h5py.File(path, "w", **dict(file_options)) as file:
        for name, array in arrays.items():
            is_dataset = isinstance(array, np.ndarray) and array.ndim and array.size
            if is_dataset:
                file.create_dataset(name, data=array, **options)
            else:
                file[name] = array
    return path


def listed(path):
    return open_checkpoint(path)[0]


def assert_holds(path, arrays):
    tensors = listed(path).tensors
    assert tensors.keys() == arrays.keys()
    for name, array in arrays.items():
        read = gather(tensors[name], None, limit=31)
        assert (read.dtype, read.shape, read.tobytes()) == (
            array.dtype,
            array.shape,
            array.tobytes(),
        )
    return tensors


@pytest.mark.parametrize("file_options", [{}, {"userblock_size": 512}, {"libver": "latest"}])
def test_plain_datasets_are_mapped(tmp_path, file_options):
    tensors = assert_holds(write(tmp_path / "a.h5", ARRAYS, file_options), ARRAYS)
    assert all(isinstance(tensors[name], MappedTensor) for name in ARRAYS if name != "empty")


def test_compressed_datasets(tmp_path):
    assert_holds(write(tmp_path / "a.hdf5", ARRAYS, **PACKED), ARRAYS)
    assert_holds(write(tmp_path / "a.hdf5", {"cube": -CUBE}, **PACKED), {"cube": -CUBE})


def test_order(tmp_path):
    arrays = dict.fromkeys(["z", "layer10/w", "layer2/w"], CUBE)
    assert list(listed(write(tmp_path / "a.h5", arrays)).tensors) == list(arrays)[::-1]
    tracked = write(tmp_path / "b.h5", arrays, {"track_order": True})
    assert list(listed(tracked).tensors) == list(arrays)


def test_types_that_the_library_converts(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        twelve_bits = h5py.h5t.STD_I16LE.copy()
        twelve_bits.set_precision(12)
        file.create_dataset("odd", data=-CUBE, dtype=h5py.Datatype(twelve_bits))
        for name, chunks in ("rows", None), ("chunked", (2,)):
            file.create_dataset(name, (3,), ("f4", (4, 5)), chunks=chunks)[...] = CUBE
        file.create_dataset("unwritten", (2,), "f4", fillvalue=7)
    arrays = {"odd": -CUBE.astype("i2"), "rows": CUBE, "chunked": CUBE}
    assert_holds(tmp_path / "a.h5", arrays | {"unwritten": np.float32([7, 7])})


def test_strings_and_records_are_compared_by_bytes(tmp_path):
    def arrays(last):
        text = h5py.string_dtype()
        ragged = np.array([np.arange(2), np.arange(last)], h5py.vlen_dtype("i8"))
        return {
            "fixed": np.array([["ab", "c"], ["d", last]], "S2"),
            "text": np.array(["é", "x" * last], text),
            "scalar": str(last),
            "ragged": ragged,
            "record": np.array([(1, last)], np.dtype([("a", "u1"), ("b", ">f8")], align=True)),
            "mixed": np.array([(1, str(last))], [("a", "u1"), ("b", text)]),
        }

    a, b = write(tmp_path / "a.h5", arrays(3)), write(tmp_path / "b.h5", arrays(4))
    packed = write(tmp_path / "c.h5", arrays(3), chunks=True)
    assert [row.status for row in ac.diff_all(a, packed).rows] == ["same"] * 6
    assert [row.status for row in ac.diff_all(a, b).rows] == ["different"] * 6


def test_links_and_what_is_not_compared(tmp_path):
    path = write(tmp_path / "a.h5", {"a/w": CUBE, "none": h5py.Empty("f4")})
    with h5py.File(path, "a") as file:
        file["b"], file["a/up"], file["tied"] = file["a"], file["/"], file["a/w"]
        for name, target in {"a/x": "w", "soft": "/tied", "lost": "/no", "me": "/me"}.items():
            file[name] = h5py.SoftLink(target)
        file["a/w"].attrs.update(scale=0.5, note="text")
    assert_holds(path, dict.fromkeys(["a/w", "a/x", "b/w", "tied", "soft"], CUBE))
    assert listed(path).passed_over.keys() == {"a/up", "lost", "me", "none"}


def test_soft_links_are_resolved_step_by_step(tmp_path):
    path = write(tmp_path / "a.h5", {"g/x": CUBE, "g/y": CUBE + 1})
    links = {"l": "/g", "w": "/l/y", "g/v": "./x", "u": "l//./v", "g/no": "../w", "o": "/o/x"}
    with h5py.File(path, "a") as file:
        for name, target in links.items():
            file[name] = h5py.SoftLink(target)
        wanted = {name: file[name][()] for name in ("g/x", "g/y", "l/x", "l/y", "w", "g/v", "u")}
    assert_holds(path, wanted)
    assert listed(path).passed_over.keys() == {"g/no", "o"}


@pytest.mark.parametrize("kind", ["a link", "external storage", "a virtual dataset"])
def test_nothing_outside_the_file_is_opened(tmp_path, kind):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        other = str(tmp_path / "pipe")
        file["w"] = CUBE
        if kind == "a link":
            file["x"], file["xx"] = h5py.ExternalLink(other, "/"), h5py.SoftLink("/x/w")
        elif kind == "external storage":
            file.create_dataset("x", (2,), "f4", external=other)
        else:
            layout = h5py.VirtualLayout((2,), "f4")
            layout[:] = h5py.VirtualSource(other, "w", (2,))
            file.create_virtual_dataset("x", layout)
    os.mkfifo(other)  # To open it would wait for ever.
    assert_refused(path, f"outside the file, as {kind}")
    assert ac.diff_all(path, {"w": CUBE}, exclude="x").ok


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"shape": (10**6, 10**6)}, "never written"),
        ({"shape": (10**6, 10**6), "chunks": (10, 10)}, "never written"),
        # No plugin has this number. netCDF4 brings those of the usual filters.
        ({"shape": (4,), "compression": 511, "allow_unknown_filter": True}, "filter 511"),
        ({"shape": (4,), "name": "g/" * 66 + "w"}, "over 64 deep"),
    ],
)
def test_datasets_that_are_refused(tmp_path, options, cause):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset(**{"name": "w", "dtype": "f4"} | options)
    assert_refused(tmp_path / "a.h5", cause)


@pytest.mark.parametrize("top", ["", "model_weights/"])
@pytest.mark.parametrize("scope", ["{}/{}:0", "sequential_1/{}/{}", "tf_model/{}/{}:0"])
def test_keras_2_names_and_order(tmp_path, top, scope):
    layers, weights = ["out", "dense"], ["kernel", "bias"]
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for layer in layers:
            group = file.create_group(top + layer)
            group.attrs["weight_names"] = names = [scope.format(layer, n) for n in weights]
            group.update(dict.fromkeys(names, CUBE))
        file[top or "/"].attrs["layer_names"] = np.array(layers, "S")
    names = [f"{layer}/{weight}" for layer in layers for weight in weights]
    assert list(assert_holds(tmp_path / "a.h5", dict.fromkeys(names, CUBE))) == names


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("options", [{}, PACKED])
def test_keras_3_archives(tmp_path, method, options):
    arrays = {"layers/dense/vars/0": CUBE, "layers/dense/vars/1": NARROW["bfloat16"]}
    inner = write(
        tmp_path / "a.h5",
        arrays | {"layers/dense/vars/1": NARROW["bfloat16"].view("V2")},
        **options,
    )
    with h5py.File(inner, "a") as file:
        file["layers/dense/vars/1"].attrs["dtype"] = "bfloat16"
    with zipfile.ZipFile(path := tmp_path / "a.keras", "w", method) as archive:
        archive.writestr("metadata.json", "{}")
        archive.write(inner, "model.weights.h5")
        archive.writestr("assets/vocabulary.txt", "a")
    assert_holds(path, arrays)
    assert list(listed(path).unread) == ["assets/vocabulary.txt"]
    os.truncate(path, path.stat().st_size - 30)
    assert_refused(path, "cut off")


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_flipped_bit_in_a_keras_archive(tmp_path, method):
    inner = write(tmp_path / "a.h5", {"vars/0": CUBE})
    with zipfile.ZipFile(path := tmp_path / "a.keras", "w", method, compresslevel=0) as archive:
        archive.write(inner, "model.weights.h5")
    content = bytearray(path.read_bytes())
    content[content.index(CUBE.tobytes())] ^= 1
    path.write_bytes(content)
    assert_refused(path, "CRC-32")


def test_bfloat16_that_an_older_keras_did_not_name(tmp_path):
    path = write(tmp_path / "a.h5", dict.fromkeys(["vars/0", "x"], NARROW["bfloat16"].view("V2")))
    assert [each.stored_dtype for each in listed(path).tensors.values()] == ["bfloat16", "|V2"]


def test_keras_3_shards(tmp_path):
    shards = [f"model_0000{n}.weights.h5" for n in range(2)]
    for number, shard in enumerate(shards):
        write(tmp_path / shard, {f"vars/{number}": CUBE})
    (tmp_path / "model.weights.json").write_text(json.dumps({"weight_map": {"/vars": shards}}))
    assert_holds(tmp_path, {"vars/0": CUBE, "vars/1": CUBE})


def test_a_damaged_chunk_and_a_cut_off_file(tmp_path):
    path = write(tmp_path / "a.h5", {"w": CUBE}, **PACKED)
    with h5py.File(path) as file:
        offset = file["w"].id.get_chunk_info(0).byte_offset
    with path.open("r+b") as stream:
        stream.seek(offset + 9)
        stream.write(b"??")
    assert_refused(path, "damaged")
    os.truncate(path, offset)
    assert_refused(path, "cut off")


def test_a_file_on_which_the_library_never_returns(tmp_path):
    path = write(tmp_path / "a.h5", {"text": "abc"})
    content = bytearray(path.read_bytes())
    # The heap's free space, after its header and one string, now has a size of 0.
    free = content.index(b"GCOL") + 16 + 24
    content[free : free + 16] = bytes(16)
    path.write_bytes(content)
    hurry = "import akg_compare.verify.formats.hdf5.datasets as own; own.SECONDS_TO_LIST_ONE = 0.2"
    worker.call("builtins:exec", hurry, library="h5py")
    assert_refused(path, "libhdf5 did not finish")


def test_a_crash_of_the_library(tmp_path, monkeypatch):
    call = worker.call
    with monkeypatch.context() as patch:
        crash = "signal:raise_signal", signal.SIGSEGV
        patch.setattr(worker, "call", lambda *_, library: call(*crash, library=library))
        assert_refused(write(tmp_path / "a.h5", {"w": CUBE}), "libhdf5 ended on it: Segm")
    assert_holds(tmp_path / "a.h5", {"w": CUBE})


@pytest.mark.parametrize(("library", "suffix"), [("h5py", ".h5"), ("onnx", ".onnx")])
def test_without_the_extra(tmp_path, monkeypatch, library, suffix):
    monkeypatch.setitem(sys.modules, library, None)
    (path := tmp_path / f"a{suffix}").write_bytes(b"?")
    assert_refused(path, rf"needs the {library} package.*\[formats\]")
