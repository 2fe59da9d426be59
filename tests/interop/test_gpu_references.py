"""torch's and CuPy's tensors on a GPU beside a reference on the host."""

import pytest

import akg_compare as ac
from akg_compare.verify.tensors import blockwise
from tests.verify.test_diff import figures, nearly_equal


def test_either_side_may_be_on_the_host(library, monkeypatch):
    monkeypatch.setattr(blockwise, "BLOCK_BYTES", 1600)
    actual, expected = nearly_equal((30, 40))
    wanted, tensors = figures(actual, expected), [*map(library.put, (actual, expected))]
    for pair in (tensors[0], expected), (actual, tensors[1]), tensors:
        report = ac.diff(*pair)
        assert {name: getattr(report, name) for name in wanted} == wanted
    ac.assert_close(tensors[0], actual)


def test_the_reference_may_be_a_torch_tensor(cuda):
    torch = pytest.importorskip("torch")
    actual, expected = nearly_equal((30, 40))
    (there,), wanted = cuda.put(actual), ac.diff(actual, expected)
    plain = torch.from_numpy(expected)
    for reference in plain, torch.nn.Parameter(plain), (-plain)._neg_view():
        report = ac.diff(there, reference)
        assert (report.mismatches, report.worst_values) == (wanted.mismatches, wanted.worst_values)
    ac.assert_close(torch.from_numpy(actual), there)
    assert str(ac.diff_all({"w": there}, {"w": plain})) == str(
        ac.diff_all({"w": actual}, {"w": plain})
    )


def test_nothing_is_uploaded_in_a_capture(library):
    actual, expected = nearly_equal((30, 40))
    tensor = library.put(actual)
    with library.capture(), pytest.raises(ac.TargetError, match="expected would be copied"):
        ac.diff(tensor, expected)
