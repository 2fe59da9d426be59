"""`first_divergence` on series with a known error, and on faults planted in a small model."""

import copy

import numpy as np
import pytest

import akg_compare as ac

torch = pytest.importorskip("torch")
nn = torch.nn
VALUES = np.random.default_rng(0).normal(size=1000).astype(np.float32)


def first(*pairs, **options):
    """Each pair is `(actual, expected)`, or a relative error. The answer is a position."""
    pairs = [n if isinstance(n, tuple) else (VALUES * np.float32(1 + n), VALUES) for n in pairs]
    actual, expected = (
        {str(at): value for at, value in enumerate(side) if value is not None}
        for side in zip(*pairs, strict=True)
    )
    name = ac.diff_all(actual, expected, **options).first_divergence
    return name and int(name)


def changed(values, index, value):
    values = values.copy()
    values[index] = value
    return values


def half(error):
    return (VALUES * (1 + error)).astype(np.float16), VALUES


@pytest.mark.parametrize(
    ("errors", "position"),
    [
        ([0, 0], None),
        ([0, 5e-6], None),
        ([0, 7e-6], 1),
        ([1e-3, 1e-3], 0),
        ([4e-6, 2e-5, 1e-4, 5e-4], None),
        ([4e-6, 2e-5, 1.4e-4, 1], 2),
        ([4e-6, 2e-5, 0, 0, 1e-4], None),
    ],
)
def test_the_error_must_jump_above_the_rounding_and_all_before_it(errors, position):
    assert first(*errors, exact=True) == position


def test_the_narrower_dtype_sets_the_rounding_and_later_rows_inherit_its_noise():
    assert first(half(2e-3), 5e-3) is None
    assert first(half(4e-3)) == 0
    assert first(half(0), 1e-3) is None
    assert first(half(0), 1e-2) == 1


def test_a_row_that_passes_is_never_named():
    assert first(1e-6, 1e-3, rtol=0.1) is None
    assert first(1e-6, 2e-6, exact=True) is None


@pytest.mark.parametrize(
    ("errors", "position"),
    [
        ([0.01, 0.01, 0, 0.01], None),
        ([0.01, 0.01, 1, 0.01], 2),
        ([0.01, 0.04, 1], 2),
        ([0.01, 0.01, 0.04, 0.05], 2),
    ],
)
def test_the_broken_tensor_of_a_quantised_model(errors, position):
    assert first(*errors, min_snr=30) == position


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_value_that_is_not_finite_diverges_unless_both_have_it(value):
    spoiled = changed(VALUES, 3, value)
    assert first(0, (spoiled, VALUES), 1) == 1
    assert first((spoiled, spoiled), equal_nan=True) is None


def test_shapes_and_plain_values_diverge_and_rows_of_one_side_do_not():
    assert first(0, (VALUES[:5], VALUES), 1) == 1
    assert first(("gelu", "gelu"), ("relu", "gelu")) == 1
    assert first((None, VALUES), (VALUES, None), 0) is None


def test_a_cast_is_no_divergence_and_hides_nothing_after_it():
    mask = [np.where(VALUES > 0, np.finfo(n).min, 0).astype(n) for n in (np.float16, np.float32)]
    tiny = VALUES * np.float32(1e-9)
    assert first(tuple(mask), (tiny.astype(np.float16), tiny), 0.1) == 2


def test_noise_may_flip_a_few_integers():
    ids = np.arange(1000, dtype=np.int32)
    one, many = (changed(ids, slice(count), 10**6) for count in (1, 100))
    assert first((ids, ids), (one, ids)) == 1
    assert first(half(1e-3), (one, ids), 0.1) == 2
    assert first(half(1e-3), (many, ids)) == 1


def test_values_that_cancel_leave_noise_and_no_divergence():
    residue = VALUES[::-1] * np.float32(1e-6), VALUES * np.float32(1e-6)
    assert first(1e-6, residue, 1e-3) == 2
    assert first(0, residue) == 1


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.act = nn.LayerNorm(32), nn.Linear(32, 32), nn.GELU()
        self.down = nn.Linear(32, 32)

    def forward(self, x):
        return x + self.down(self.act(self.up(self.norm(x))))


FAULTS = {
    "relu": ("act", lambda block: setattr(block, "act", nn.ReLU())),
    "transposed": ("up", lambda block: block.up.weight.copy_(block.up.weight.T.clone())),
    "bias": ("down", lambda block: block.down.bias.zero_()),
    "scale": ("up", lambda block: block.up.weight.mul_(1.5)),
    "channel": ("down", lambda block: block.down.weight[-1].neg_()),
    "nan": ("norm", lambda block: block.norm.bias[0].fill_(torch.nan)),
}
FINE_FAULTS = {
    "tanh": ("act", lambda block: setattr(block, "act", nn.GELU("tanh"))),
    "eps": ("norm", lambda block: setattr(block.norm, "eps", 1e-4)),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@torch.no_grad()
def test_planted_faults(dtype):
    torch.manual_seed(0)
    model, batch = nn.Sequential(*(Block() for _ in range(6))), torch.randn(16, 32)
    port = copy.deepcopy(model).to(dtype)
    # Another order of summation, so that float32 has noise too.
    order = torch.randperm(32)
    for block in port:
        block.down.weight.copy_(block.down.weight[:, order])
        block.down.register_forward_pre_hook(lambda _, inputs: inputs[0][:, order])
    with ac.record(model) as expected:
        model(batch)

    def compared(port):
        with ac.record(port) as actual:
            port(batch.to(dtype))
        return ac.diff_all(actual, expected)

    sound = compared(port)
    assert sound.rows[-1].report.unequal
    assert sound.first_divergence is None
    for title, (part, plant) in (
        FAULTS | FINE_FAULTS if dtype == torch.float32 else FAULTS
    ).items():
        for layer in (0, 4):
            faulty = copy.deepcopy(port)
            plant(faulty[layer])
            assert compared(faulty).first_divergence == f"{layer}.{part}", title
