"""The check that find_layer.py and rank_quantised.py share: every figure, against NumPy."""

from collections.abc import Mapping
from typing import Any

import numpy as np

import akg_compare as ac


def numpy_figures(actual: Any, expected: Any) -> dict[str, float]:
    """Compute the aggregate figures of two finite tensors in float64."""
    got, wanted = (np.asarray(side).astype(np.float64).ravel() for side in (actual, expected))
    error = got - wanted
    if not error.any():
        return {"mean_abs": 0, "rmse": 0, "bias": 0, "rel_l2": 0, "snr_db": np.inf, "cosine": 1}
    rel_l2 = np.linalg.norm(error) / np.linalg.norm(wanted)
    return {
        "mean_abs": np.abs(error).mean(),
        "rmse": np.sqrt(np.square(error).mean()),
        "bias": error.mean(),
        "rel_l2": rel_l2,
        "snr_db": -20 * np.log10(rel_l2),
        "cosine": got @ wanted / (np.linalg.norm(got) * np.linalg.norm(wanted)),
    }


def check_figures(
    result: ac.DiffResult, actual: Mapping[str, Any], expected: Mapping[str, Any]
) -> None:
    """Require ten digits of each figure, in each row that both sides have."""
    rows = [row for row in result.rows if row.report is not None]
    assert {row.name for row in rows} == actual.keys() & expected.keys()
    for row in rows:
        figures = numpy_figures(actual[row.name], expected[row.name])
        for field, value in figures.items():
            # The terms of the bias cancel, so its rounding is relative to their size.
            slack = 1e-10 * figures["mean_abs"] if field == "bias" else 0
            ours, message = getattr(row.report, field), f"{field} of {row.name}"
            np.testing.assert_allclose(ours, value, rtol=1e-10, atol=slack, err_msg=message)
    print(f"\nAll six figures of {len(rows)} tensors agree with NumPy in float64.")
