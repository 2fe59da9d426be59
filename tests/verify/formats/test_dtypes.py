"""Dtypes with no arithmetic here: each has a row, and is compared by its bytes."""

import numpy as np
import pytest

import akg_compare as ac
from akg_compare.verify.formats.blocks import Boxes
from akg_compare.verify.formats.checkpoint import open_checkpoint
from tests.verify.formats.test_files import CUBE, NARROW, assert_refused, gather, safetensors_bytes

BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6, "F8_E8M0": 8}
WHOLE = CUBE.astype(int)
RECORD = np.dtype([("é字", "u1"), ("b", ">i4", (2,))], align=True)


def statuses(actual, expected):
    return [row.status for row in ac.diff_all(actual, expected).rows]


@pytest.mark.parametrize("code", BITS)
def test_safetensors(tmp_path, code):
    def write(name, dtype, shape, last):
        entries = {"w": {"dtype": dtype, "shape": shape, "data_offsets": [0, BITS[code]]}}
        path = tmp_path / f"{name}.safetensors"
        path.write_bytes(safetensors_bytes(entries, bytes(BITS[code] - 1) + last))
        return path

    a, b = write("a", code, [2, 4], b"\0"), write("b", code, [2, 4], b"\1")
    other = write("c", "U8", [2, BITS[code] // 2], b"\0")
    assert statuses(a, a) + statuses(a, b) == ["same", "different"]
    assert not ac.diff_all(a, other).ok


@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
@pytest.mark.parametrize("dtype", ["U3", "S3", "M8[s]", "m8[ns]", RECORD], ids=str)
def test_numpy_in_any_order_of_axes_and_bytes(tmp_path, dtype):
    array = WHOLE.astype(dtype)
    other_form = np.asfortranarray(array).astype(array.dtype.newbyteorder())
    changed = array.copy()
    changed[2, 3, 4] = changed[0, 0, 0]
    np.save(tmp_path / "a.npy", array)
    for form, status in (other_form, "same"), (array, "same"), (changed, "different"):
        np.savez_compressed(tmp_path / "b.npz", w=form)
        assert statuses(tmp_path / "a.npy", tmp_path / "b.npz") == [status]


def test_the_same_bytes_with_another_meaning(tmp_path):
    times = np.arange(4).reshape(2, 2).astype("M8[s]")
    np.savez(tmp_path / "a.npz", order=times, unit=times)
    np.savez(tmp_path / "b.npz", order=times.T, unit=times.view("M8[ms]"))
    assert statuses(tmp_path / "a.npz", tmp_path / "b.npz") == ["different"] * 2


def test_any_run_of_the_bytes_of_a_fortran_array(tmp_path):
    array = WHOLE.astype("S3")
    np.save(tmp_path / "a.npy", np.asfortranarray(array))
    data, content = open_checkpoint(tmp_path / "a.npy")[0].tensors[None].data, array.tobytes()
    assert gather(data).tobytes() == content
    ends = np.sort(np.random.default_rng(0).integers(0, len(content) + 1, (100, 2))).tolist()
    read = data.read(Boxes.of((len(content),), [(slice(*pair),) for pair in ends]))
    assert [each.tobytes() for each in read] == [content[start:stop] for start, stop in ends]


@pytest.mark.parametrize("name", NARROW)
def test_numpy_loses_the_narrow_floats(tmp_path, name):
    np.save(tmp_path / "a.npy", NARROW[name])
    np.savez(tmp_path / "a.npz", w=NARROW[name])
    for file in "a.npy", "a.npz":
        assert_refused(
            tmp_path / file, r"^ holds raw bytes of the stored type .[Vf]\d.*safetensors"
        )
