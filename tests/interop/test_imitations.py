"""Steps on other libraries' columns give what those libraries give, or are refused."""

import itertools
import random

import pytest

from tests.backends import RUNS_ALL
from tests.interop import imitations
from tests.interop.imitations import NUMBERS, OF_ONE, OF_TIMES, OF_TWO, TIMES, WITH_NULLS, Case

OF_NUMBERS = [each for each in imitations.LIBRARIES if each not in ("numpy", "zoned")]
WITH_TIMES = ["numpy", "pandas", "zoned", "index", "pandas-arrow", "polars", "xarray", "arrow"]
COLUMNS = ["pandas", "nullable", "pandas-arrow", "polars", "xarray", "masked", "no mask", "arrow"]
# This many forms share their kernels.
BATCH = 24


def check(case, forms, count, seeds):
    """Checks a sample of the forms. Those that are refused compile nothing."""
    drawn = random.Random(str(case)).sample(forms, min(count, len(forms)))
    traced = [each for each in drawn if imitations.is_traced(case, each)]
    batches = (traced[at : at + BATCH] for at in range(0, len(traced), BATCH))
    assert not [fault for each in batches for fault in imitations.faults(case, each, seeds)]


def cases(libraries, dtypes, count):
    """Each library takes `count` pairs of dtypes in turn, with nulls and without."""
    pairs = itertools.cycle(zip(dtypes, [*dtypes[1:], dtypes[0]], strict=True))
    for library in libraries:
        for at, (one, other) in enumerate(itertools.islice(pairs, count)):
            if library not in ("pint", "astropy") or "bool" not in (one, other):
                yield Case(library, one, library, other, library in WITH_NULLS and at % 3 != 1)


def name(case):
    return "-".join(map(str, dict.fromkeys(case)))


@pytest.mark.parametrize("case", [*cases(OF_NUMBERS, NUMBERS, 3 if RUNS_ALL else 1)], ids=name)
def test_numbers(case):
    check(case, OF_ONE + OF_TWO, *((48, range(5)) if RUNS_ALL else (8, [1, 2])))


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", [*cases(WITH_TIMES, TIMES, 2)], ids=name)
def test_times(case):
    check(case._replace(other_dtype=case.dtype), OF_TIMES, 40, range(5))


@pytest.mark.exhaustive
@pytest.mark.parametrize("pair", [*itertools.permutations(COLUMNS, 2)], ids="-".join)
def test_two_libraries(pair):
    check(Case(pair[0], "float64", pair[1], "int64", True), OF_TWO, 16, range(3))


EVERYDAY = "a > 1; a <= f; (a > 1) & ~(b < i) | p; a + b; a * 2 - 1; a / b; a > a.mean(); abs(-a)"
TOTALS = "a.sum(); a.mean(); a.min(); a.max(); (a > 1).sum()"
OWN = {
    "pandas": "a == b; a[p]; a.isin([1, 2]); a.between(1, f); a.count(); a.clip(1, 5); a.std()",
    "polars": "a == b; a.filter(p); a.is_in(b); a.is_between(1, f); a.count(); a.std()",
    "xarray": "a == b; a[p]; a.isin([1, 2]); a.count(); a.std()",
    "masked": "a == b; a[a > 1]; np.isin(a, [1, 2]); a.count(); a.std(); a.filled(0)",
    "chunks": "a[p]; a.is_null(); a.fill_null(0)",
}
OWN |= {"nullable": OWN["pandas"], "pandas-arrow": "a == b; a[p]; a.between(1, f); a.count()"}


@pytest.mark.parametrize("library", OWN)
@pytest.mark.parametrize("dtype", ["float64", "int32"])
def test_everyday_steps_are_not_refused(library, dtype):
    case = Case(library, dtype, library, dtype, library in WITH_NULLS)
    forms = f"{EVERYDAY}; {TOTALS}; {OWN[library]}".split("; ")
    assert [each for each in forms if not imitations.is_traced(case, each)] == []
