"""`ac.open_tensors`."""

import gc
import os

import numpy as np
import pytest
from safetensors.numpy import save_file

import akg_compare as ac
from akg_compare.verify.formats import mapping
from akg_compare.verify.formats.checkpoint import open_checkpoint
from akg_compare.verify.formats.tensors import OpaqueTensor

ARRAYS = {
    "layer.weight": np.arange(60_000, dtype="float32").reshape(200, 300),
    "layer.bias": np.float32([1, 2]),
    "empty": np.zeros((0, 3), "float32"),
    "step": np.array(7, "float32"),
}


@pytest.fixture
def path(tmp_path):
    save_file(ARRAYS, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("form", ["file", "folder", "npz"])
def test_arrays_are_read_only_and_outlive_the_mapping(path, tmp_path, monkeypatch, form):
    monkeypatch.chdir(tmp_path)
    if form == "npz":
        np.savez_compressed("model.npz", **ARRAYS)
    with ac.open_tensors({"file": path, "folder": ".", "npz": "model.npz"}[form]) as tensors:
        monkeypatch.chdir(tmp_path.parent)
        arrays = dict(tensors)
        part = tensors["layer.weight"][5]
    del tensors
    gc.collect()
    assert arrays.keys() == ARRAYS.keys()
    np.testing.assert_array_equal(part, ARRAYS["layer.weight"][5])
    for name, array in arrays.items():
        np.testing.assert_array_equal(array, ARRAYS[name], strict=True)
        assert not array.flags.writeable


def test_only_an_array_needs_the_file(path):
    tensors = ac.open_tensors(path)
    path.write_bytes(b"other")
    assert tensors.info("layer.weight") == ((200, 300), np.float32, "float32", path)
    assert ("step" in tensors, "other" in tensors, tensors.get(0), len(tensors)) == (1, 0, None, 4)
    assert repr(tensors).endswith("4 tensors: 'empty', 'layer.bias', 'layer.weight', ...>")
    with pytest.raises(
        KeyError, match=r"no tensor 'layer\.wieght'; the closest is 'layer\.weight'"
    ):
        tensors["layer.wieght"]
    with pytest.raises(ac.FormatError, match="changed while"):
        tensors["step"]
    with pytest.raises(TypeError):
        tensors["step"] = 1


def test_the_arrays_of_a_file_share_one_descriptor_while_they_live(tmp_path):
    save_file({f"w{n}": np.ones(20_000, "float32") for n in range(50)}, tmp_path / "a.safetensors")
    gc.collect()
    tensors, before = ac.open_tensors(tmp_path), len(os.listdir("/proc/self/fd"))
    arrays = [*tensors.values()]
    assert np.shares_memory(arrays[0], tensors["w0"])
    assert len(os.listdir("/proc/self/fd")) == before + 1
    del arrays
    assert len(os.listdir("/proc/self/fd")) == before


def test_a_bare_array_takes_the_name_of_its_file(tmp_path):
    np.save(tmp_path / "logits.npy", ARRAYS["layer.weight"].T)
    ((name, array),) = ac.open_tensors(tmp_path / "logits.npy").items()
    assert name == "logits"
    np.testing.assert_array_equal(array, ARRAYS["layer.weight"].T)


def test_tied_opaque_and_skipped_entries(path):
    listing, files = open_checkpoint(path)
    bias = listing.tensors["layer.bias"]
    listing.tensors["packed"] = OpaqueTensor(bias.source, "F4", (16,), bias)
    listing.aliases, listing.passed_over = {"head": "layer.bias"}, {"args": "argparse.Namespace"}
    tensors = mapping.TensorMapping("model", listing, files)
    assert ([*tensors][-1], tensors["head"].tolist()) == ("head", [1, 2])
    assert tensors.info("packed")[:3] == ((16,), None, "F4")
    with pytest.raises(ac.DTypeError, match="stored as F4"):
        tensors["packed"]
    with pytest.raises(KeyError, match=r"skipped \(argparse\.Namespace\)"):
        tensors["args"]


def test_weights_that_are_not_read_give_a_warning_and_fail_a_comparison(path, tmp_path):
    np.save(tmp_path / "head.npy", np.ones(2))
    with pytest.warns(UserWarning, match=r"not read \(head\.npy\)"):
        tensors = ac.open_tensors(tmp_path)
    assert ac.diff_all(tensors, ARRAYS).summary().startswith("INCOMPLETE")


@pytest.mark.parametrize("given", [None, "", "a\0", "absent.npy"])
def test_bad_paths(given):
    with pytest.raises(ac.Error, match="path"):
        ac.open_tensors(given)


def test_a_comparison_asks_for_no_array(path, monkeypatch):
    monkeypatch.delattr(mapping.TensorMapping, "__getitem__")
    tensors, other = ac.open_tensors(path), ARRAYS | {"layer.bias": np.float32([1, 3])}
    assert ac.diff_all(tensors, path).ok
    assert [n.name for n in ac.diff_all(other, tensors).rows if not n.ok] == ["layer.bias"]
    ac.assert_close(tensors, ARRAYS)
    ac.assert_close({"model": tensors}, {"model": tensors})
    with pytest.raises(AssertionError, match=r"1 of 4 leaves differ\n\['layer\.bias'\]"):
        ac.assert_close(tensors, other)
