"""torch's spellings, and which library decides where they collide with NumPy's."""

import numpy as np
import pytest
import torch

from tests.frontend.unchanged import assert_alike, mapped
from tests.strict import fuse

X = torch.tensor([[1.0, -2.0, 3.5], [0.0, 4.0, -1.5]])
K = torch.tensor([[2, 0, 1], [1, 1, 0]])


def elementwise(x, k):
    yield torch.where(x > 0, x, 0), x.where(k > 0, -x), x.clamp(min=0), x.clamp_max(1), x.relu()
    yield x.abs().sqrt(), x.pow(2), x.mul(2).sub(x), x.gt(0), torch.max(x, -x), x > X, X * x
    yield k.div(2, rounding_mode="floor"), x.nan_to_num(), torch.isin(k, k[0, :1]), x.clone()
    yield x.masked_fill(k == 1, torch.finfo(x.dtype).min), k.float(), k.to(x.dtype), x.type_as(k)
    yield x.to(torch.int32), x.bool(), x.dtype == torch.float32, torch.bucketize(x, x[1, :2])


def reductions(x, k):
    yield x.sum(dim=1, keepdim=True), x.sum(0, True), torch.mean(x, -1), x.max(), x.amin(dim=(0, 1))
    yield tuple(x.max(1)), x.min(dim=0).indices, x.argmax(1, True), (x > 0).any(1), k.cumsum(1)
    yield x.std(), torch.var(x, 1, unbiased=False), x.norm(dim=1), torch.linalg.norm(x, dim=0)
    yield (x > 0).nonzero(), torch.nonzero(k, as_tuple=True), x.masked_select(k > 0), k.prod(0)


def shapes(x, k):
    yield (
        x.transpose(0, 1),
        x.t(),
        x.unsqueeze(-1).permute(2, 0, 1),
        x.view(-1),
        x.view(torch.int32),
    )
    yield x.size(0), tuple(x.size()), x.numel(), x.dim(), x[None].squeeze(0).squeeze(1), x.unbind(1)
    yield x[None].flatten(1), x[:1].expand(4, -1), x[0].expand_as(k), x.repeat(2, 1), x.flip([1])
    yield torch.cat([x, x], dim=1), torch.stack([x, x], -1), x.gather(1, k), x.index_select(1, k[0])
    yield torch.arange(x.size(1), device=x.device) < k, torch.zeros(x.shape), x.new_ones(2)
    yield x.scatter(1, k[:, :1], 9.0), x.scatter_add(1, k, x), x.roll(1, 1), torch.zeros_like(k)


def in_place(x, k):
    x.clamp_(max=3).masked_fill_(k == 0, 7).mul_(2)
    yield x, k.zero_()


def arrays(values):
    return mapped(lambda n: n.numpy() if isinstance(n, torch.Tensor) else n, values)


@pytest.mark.parametrize("group", [elementwise, reductions, shapes, in_place])
def test_as_torch(group):
    ours, theirs = ([X.clone(), K.clone()] for _ in range(2))
    actual, expected = fuse(lambda x, k: [*group(x, k)])(*ours), [*group(*theirs)]
    assert mapped(type, actual) == mapped(type, expected)
    assert_alike(arrays((actual, ours)), arrays((expected, theirs)), group is reductions)


def test_the_operands_library_is_part_of_the_key():
    fused = fuse(lambda x: (x.transpose(0, 1), x.nonzero()[0]))
    for _ in range(2):
        assert [each.shape for each in fused(X)] == [(3, 2), (2,)]
        assert [each.shape for each in fused(X.numpy())] == [(2, 3), (5,)]


def test_in_a_mix_each_value_has_its_own_librarys_rules():
    def function(x, k, array):
        return (
            x.max(1).values,
            array.max(1),
            k / 2,
            array / 2,
            (k + array) / 2,
            np.where(k, 1, 0) / 2,
        )

    given = X, K, K.numpy()
    assert_alike(arrays(fuse(function)(*given)), arrays(function(*given)))


def test_torchs_methods_on_an_array_have_numpys_rules():
    assert fuse(lambda x: x.max(dim=1).values / 2)(np.int8([[1, 2]])).dtype == "float64"
