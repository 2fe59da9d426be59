"""The tuner on passes that read tables or gather in parts."""

import pytest

import akg_compare as ac
from tests.jobs import OPERANDS


@pytest.mark.exhaustive
def test_the_tuner_tries_every_kind_of_pass(own_home):
    def function(x, labels, edges):
        return ac.isin(labels, edges), ac.bincount(labels), ac.filter(x, x > 6), ac.sum(x, 0)

    result = ac.tune(function, *OPERANDS, trials=12)
    assert (result.trials, result.failures) == (12, 0)
    assert any(name.startswith("dense_from") for name in result.default_choices)
