"""The readers: every format gives back the arrays that were saved, or names what is wrong."""

import io
import json
import os
import pickle
import re
import tracemalloc
import zipfile

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import akg_compare as ac
from akg_compare.verify.formats.blocks import Blocks
from akg_compare.verify.formats.checkpoint import open_checkpoint
from akg_compare.verify.formats.tensors import UnreadableTensor

CUBE = np.arange(60, dtype=np.float32).reshape(3, 4, 5)
PLAIN = {
    "cube": CUBE,
    "scalar": np.array(2.5),
    "empty": np.zeros((0, 3), np.int16),
    "mask": CUBE > 9,
    "complex": (CUBE + 1j).astype(np.complex64),
    "large": np.array([2**63 - 1]),
}
LAYOUTS = {
    "fortran": np.asfortranarray(CUBE),
    "big_endian": CUBE.astype(">f8"),
    "both": np.asfortranarray(CUBE).astype(">i2"),
}
NARROW = {
    name: CUBE.astype(getattr(ml_dtypes, name))
    for name in ("bfloat16", "float8_e4m3fn", "float8_e5m2")
}


def gather(tensor, order="C", limit=7):
    if isinstance(tensor, UnreadableTensor):
        raise tensor.source.error(tensor.problem)
    blocks = Blocks(tensor.layout.shape, order, limit)
    whole = np.zeros(tensor.layout.shape, tensor.layout.dtype)
    for block, data in zip(blocks, tensor.read(blocks), strict=True):
        assert data.shape == whole[block].shape
        whole[block] = data
    return whole


def assert_holds(path, arrays):
    tensors = open_checkpoint(path)[0].tensors
    assert tensors.keys() == arrays.keys()
    for name, array in arrays.items():
        for order in ("C", "F", None):
            read = gather(tensors[name], order)
            assert (read.dtype, read.shape) == (array.dtype, array.shape)
            assert read.tobytes() == array.tobytes(), (name, order)


def assert_refused(path, cause, named=None):
    with pytest.raises(ac.FormatError) as caught:
        list(map(gather, open_checkpoint(path)[0].tensors.values()))
    assert str(named or path) in str(caught.value)
    # The path holds the name of the test, and so often the words that are looked for.
    assert re.search(cause, str(caught.value).replace(str(path), ""))


def npy_bytes(shape, data, descr="<f4"):
    stream = io.BytesIO()
    header = {"descr": descr, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(stream, header)
    return stream.getvalue() + data


def safetensors_bytes(entries, data, padding=0):
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8 + padding)
    return len(header).to_bytes(8, "little") + header + data


@pytest.mark.parametrize("order", ["C", "F", None])
@pytest.mark.parametrize("limit", [1, 2, 5, 7, 20, 59, 60])
def test_blocks_cover_each_element_once_within_the_limit(order, limit):
    positions = np.arange(60).reshape((3, 1, 4, 5), order=order or "C")
    runs = [positions[block].ravel(order or "C") for block in Blocks((3, 1, 4, 5), order, limit)]
    assert max(map(len, runs)) <= limit
    visited = np.concatenate(runs).tolist()
    assert (visited if order else sorted(visited)) == list(range(60))


@pytest.mark.parametrize("name", [*PLAIN, *LAYOUTS])
def test_npy(tmp_path, name):
    array = (PLAIN | LAYOUTS)[name]
    np.save(tmp_path / "a.npy", array)
    assert_holds(tmp_path / "a.npy", {None: array})


@pytest.mark.parametrize("version", [(2, 0), (3, 0)])
def test_later_npy_versions(tmp_path, version):
    with (tmp_path / "a.npy").open("wb") as file:
        np.lib.format.write_array(file, CUBE, version)
    assert_holds(tmp_path / "a.npy", {None: CUBE})


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz(tmp_path, save):
    save(tmp_path / "a.npz", **PLAIN, **LAYOUTS)
    assert_holds(tmp_path / "a.npz", PLAIN | LAYOUTS)


def test_safetensors(tmp_path):
    arrays = PLAIN | NARROW | {np.dtype(code).name: CUBE.astype(code) for code in "bBhHiIlLefd"}
    safetensors.numpy.save_file(arrays, tmp_path / "a.safetensors", metadata={"format": "np"})
    assert_holds(tmp_path / "a.safetensors", arrays)


def test_safetensors_after_a_header_of_odd_length(tmp_path):
    entries = {"cube": {"dtype": "F32", "shape": CUBE.shape, "data_offsets": [0, CUBE.nbytes]}}
    (tmp_path / "a.safetensors").write_bytes(safetensors_bytes(entries, CUBE.tobytes(), padding=1))
    assert_holds(tmp_path / "a.safetensors", {"cube": CUBE})


@pytest.mark.parametrize("name", ["A.SAFETENSORS", "mon modèle (1).safetensors"])
def test_file_names(tmp_path, name):
    (tmp_path / name).write_bytes(safetensors.numpy.save(PLAIN))
    assert_holds(tmp_path / name, PLAIN)
    assert_holds(tmp_path, PLAIN)


@pytest.fixture
def sharded(tmp_path):
    """A model as the Hugging Face cache holds it: links to blobs that have no extension."""
    folder = tmp_path / "snapshots" / "main"
    folder.mkdir(parents=True)
    (tmp_path / "blobs").mkdir()
    shard_of = {name: f"model-{n % 2}.safetensors" for n, name in enumerate(PLAIN)}
    files = {
        shard: safetensors.numpy.save({k: v for k, v in PLAIN.items() if shard_of[k] == shard})
        for shard in shard_of.values()
    }
    files["model.safetensors.index.json"] = json.dumps({"weight_map": shard_of}).encode()
    files |= {"config.json": b"{}", "pytorch_model.bin": b"unread", "._model.safetensors": b"x"}
    for number, (name, content) in enumerate(files.items()):
        (tmp_path / "blobs" / str(number)).write_bytes(content)
        (folder / name).symlink_to(f"../../blobs/{number}")
    return folder


def test_shards_through_the_index_or_the_folder(sharded):
    assert_holds(sharded, PLAIN)
    assert_holds(sharded / "model.safetensors.index.json", PLAIN)


def test_a_shard_that_was_not_downloaded(sharded):
    (sharded / "model-1.safetensors").resolve().unlink()
    assert_refused(sharded, "is a link to .* which does not exist", "model-1.safetensors")


def test_shards_without_their_index_are_not_guessed_at(sharded):
    (sharded / "model.safetensors.index.json").unlink()
    assert_refused(sharded, r"could be the weights \(model-0.safetensors, model-1")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"weight_map": {"other": "model-0.safetensors"}}', "'other' in .* does not hold it"),
        ('{"weight_map": {"cube": "../main/model-0.safetensors"}}', "not in its folder"),
        ('{"weight_map": {"cube": "index.json"}}', "no known extension"),
        ('{"weight_map": {"cube": 1}}', 'no "weight_map"'),
        ('{"weight_map": {}}', "no tensors"),
        ("[]", 'no "weight_map"'),
        ('{"weight_map": {"cu', "cut off"),
        pytest.param("[" * 100_000, "not a JSON file", id="deep"),
    ],
)
def test_bad_index(sharded, content, cause):
    (sharded / "index.json").write_text(content)
    assert_refused(sharded / "index.json", cause)


def test_paths_that_hold_no_tensors(tmp_path):
    assert_refused(tmp_path, "holds no weights")
    assert_refused(tmp_path / "absent.npy", "does not exist")
    os.mkfifo(tmp_path / "pipe.npy")
    assert_refused(tmp_path / "pipe.npy", "not a regular file")
    (tmp_path / "a.csv").write_text("1,2")
    assert_refused(tmp_path / "a.csv", "no known extension")


@pytest.mark.parametrize("suffix", [".npy", ".npz", ".safetensors", ".bin", ".json"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12\n", "Git LFS"),
        (b"<!doctype html><title>Not found</title>", "looks like an HTML page"),
    ],
)
def test_failed_downloads(tmp_path, suffix, content, cause):
    path = tmp_path / f"a{suffix}"
    path.write_bytes(content)
    assert_refused(path, cause)


SAVERS = {
    "a.npy": lambda path: np.save(path, CUBE),
    "a.npz": lambda path: np.savez(path, cube=CUBE),
    "compressed.npz": lambda path: np.savez_compressed(path, cube=CUBE),
    "a.safetensors": lambda path: safetensors.numpy.save_file({"cube": CUBE}, path),
}


@pytest.mark.parametrize("name", SAVERS)
def test_a_file_cut_off_anywhere(tmp_path, name):
    path = tmp_path / name
    SAVERS[name](path)
    for size in reversed(range(1, path.stat().st_size)):
        os.truncate(path, size)
        assert_refused(path, "cut off")


@pytest.mark.parametrize("name", SAVERS)
def test_a_damaged_byte_anywhere_is_read_or_refused(tmp_path, name):
    path = tmp_path / name
    SAVERS[name](path)
    sound = path.read_bytes()
    refused = 0
    for position, byte in enumerate(sound):
        path.write_bytes(sound[:position] + bytes([byte ^ 0x55]) + sound[position + 1 :])
        try:
            tensors = open_checkpoint(path)[0].tensors
            (read,) = map(gather, tensors.values())
        except ac.FormatError:
            refused += 1
        else:
            has_checksum = path.suffix == ".npz"
            assert np.array_equal(read, CUBE) or not has_checksum
    assert refused > 50


def test_a_file_cut_off_between_two_blocks(tmp_path):
    np.save(tmp_path / "a.npy", np.zeros(100_000))
    tensors = open_checkpoint(tmp_path / "a.npy")[0].tensors
    data = tensors[None].read(Blocks((100_000,), "C", 50_000))
    next(data)
    os.truncate(tmp_path / "a.npy", 200)
    with pytest.raises(ac.FormatError, match="changed while"):
        next(data)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (npy_bytes((10**12,), bytes(8)), "4,000,000,000,000 bytes, but 8 are stored"),
        (npy_bytes((1,), bytes(8)), "data after the array"),
        (npy_bytes((-1, -2), bytes(8)), "impossible shape"),
        (npy_bytes((0, 2**70), b""), "impossible shape"),
        (npy_bytes((1,) * 65, bytes(4)), "65 axes"),
        (npy_bytes((1,), pickle.dumps([1]), "|O"), "object array"),
        (npy_bytes((1,), bytes(2), "<V2"), "stored type .V2.*safetensors"),
        (npy_bytes((1,), bytes(8), [("x", "|O")]), "object array"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_npy_headers_that_cannot_be_followed(tmp_path, content, cause):
    (tmp_path / "a.npy").write_bytes(content)
    assert_refused(tmp_path / "a.npy", cause)
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("a.npy", content)
    assert_refused(tmp_path / "a.npz", cause)


@pytest.mark.parametrize(
    ("dtype", "shape", "offsets", "cause"),
    [
        ("F32", [3], [0, 8], "damaged"),
        ("F32", [2**40], [0, 2**42], "damaged"),
        ("F32", [1], [4, 8], "damaged"),
        ("F32", [-2], [0, 8], "damaged"),
        ("F4", [8], [0, 8], "damaged"),
    ],
)
def test_safetensors_headers_that_cannot_be_followed(tmp_path, dtype, shape, offsets, cause):
    entries = {"w": {"dtype": dtype, "shape": shape, "data_offsets": offsets}}
    (tmp_path / "a.safetensors").write_bytes(safetensors_bytes(entries, bytes(8)))
    assert_refused(tmp_path / "a.safetensors", cause)


@pytest.mark.parametrize("order", ["C", "F"])
def test_a_compressed_tensor_is_never_held_whole(tmp_path, order):
    np.savez_compressed(tmp_path / "a.npz", w=np.ones((4096, 8192), np.uint8))
    blocks = Blocks((4096, 8192), order, 1 << 20)
    tensors = open_checkpoint(tmp_path / "a.npz")[0].tensors
    tracemalloc.start()
    ones = sum(np.count_nonzero(data) for data in tensors["w"].read(blocks))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert ones == 32 << 20
    assert peak < 4 << 20
