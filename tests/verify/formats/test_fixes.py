"""Doing what a reader's error says gives the right verdict."""

import json
import re
import zipfile

import h5py
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import akg_compare as ac
from tests.verify.formats.test_gguf import write

W = np.float32([[1, 2], [3, 4]])


def advice(path, pattern):
    with pytest.raises(ac.FormatError, match=pattern) as caught:
        ac.diff_all(path, {"w": W})
    return re.search(pattern, str(caught.value))


def assert_is_compared(path, names="w"):
    assert ac.diff_all(path, dict.fromkeys(names, W)).verdict == "OK"
    assert ac.diff_all(path, dict.fromkeys(names, -W)).verdict == "DIFFERENT"


@pytest.mark.parametrize("name", ["a", "a.npz", "a.gguf", "a.h5", "a.keras"])
def test_giving_a_file_its_extension(tmp_path, name):
    save_file({"w": W}, path := tmp_path / name)
    assert_is_compared(path.rename(path.with_suffix(advice(path, r"the extension (\S+)")[1])))


def test_naming_one_of_several_files_or_an_index(tmp_path):
    for name in "vw":
        save_file({name: W}, tmp_path / f"{name}.safetensors")
    advice(tmp_path, "name the one to compare, or the index")
    assert_is_compared(tmp_path / "w.safetensors")
    (config := tmp_path / "config.json").write_text("{}")
    name = advice(config, r"name the model's folder or its (\S+)")[1]
    places = {each: f"{each}.safetensors" for each in "vw"}
    (tmp_path / name).write_text(json.dumps({"weight_map": places}))
    assert_is_compared(tmp_path, "vw")
    assert_is_compared(tmp_path / name, "vw")


def test_giving_a_part_its_name_back(tmp_path):
    write(tmp_path / "m.gguf", {"v": W, "w": W}, split_max_tensors=1)
    first, second = sorted(tmp_path.iterdir())
    moved = second.rename(tmp_path / "other.gguf")
    advice(first, f"{second.name} is missing; put all of them in one folder")
    moved.rename(tmp_path / ("m" + advice(moved, r"ends in (-\S+)")[1]))
    assert_is_compared(first, "vw")


def test_saving_numpys_files_in_another_way(tmp_path):
    np.save(array := tmp_path / "w.npy", W)
    with zipfile.ZipFile(path := tmp_path / "a.npz", "w", zipfile.ZIP_BZIP2) as archive:
        archive.write(array, array.name)
    getattr(np, advice(path, r"save it with np\.(\w+)")[1])(path, w=W)
    assert_is_compared(path)
    np.save(array, narrow := W.astype(ml_dtypes.bfloat16))
    advice(array, "save it as safetensors")
    save_file({"w": narrow}, path := tmp_path / "a.safetensors")
    assert_is_compared(path)


def test_comparing_the_file_that_holds_a_dataset(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as outer, h5py.File(tmp_path / "b.h5", "w") as inner:
        outer["w"], inner["w"] = h5py.ExternalLink("b.h5", "w"), W
    advice(tmp_path / "a.h5", "compare the file that holds it")
    assert_is_compared(tmp_path / "b.h5")
