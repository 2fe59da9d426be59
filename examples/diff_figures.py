"""The check that the examples on real models share: every figure, against NumPy."""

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


def check_row(name: str, row: Mapping[str, Any], actual: Any, expected: Any) -> None:
    """Require ten digits of each figure in a row of JSON."""
    figures = numpy_figures(actual, expected)
    for field, value in figures.items():
        # The terms of the bias cancel, so its rounding is relative to their size.
        slack = 1e-10 * figures["mean_abs"] if field == "bias" else 0
        message = f"{field} of {name}"
        np.testing.assert_allclose(float(row[field]), value, 1e-10, slack, err_msg=message)


def check_figures(
    result: ac.DiffResult, actual: Mapping[str, Any], expected: Mapping[str, Any]
) -> None:
    """Check each row that both sides have."""
    rows = [row for row in result.rows if row.report is not None]
    assert {row.name for row in rows} == actual.keys() & expected.keys()
    for row in rows:
        check_row(row.name, row.report.to_dict(), actual[row.name], expected[row.name])
    print(f"\nAll six figures of {len(rows)} tensors agree with NumPy in float64.")
