"""Calls under torch.compile, torch.export, make_fx, vmap and the rest of torch.func."""

import dataclasses
import gc
import types
import typing
import weakref

import numpy as np
import pytest

import akg_compare as ac
from akg_compare.ir.operators import OPERATORS
from tests import processes
from tests.interop import calls
from tests.strict import fuse

torch = pytest.importorskip("torch")
LIMIT = 1.0


class Bounds(typing.NamedTuple):
    low: typing.Any
    high: typing.Any


@dataclasses.dataclass
class Batch:
    x: typing.Any
    kept: typing.Any = None


class Wrapper(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *given):
        return self.function(*given)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def tensors(arrays):
    return tuple(map(torch.tensor, arrays))


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, backend=backend, **{"fullgraph": True} | options)


def same(result, expected):
    torch.testing.assert_close(result, expected, rtol=0, atol=0)


def check(function, cases, *shape, seed=1):
    given = calls.operands(*shape, seed=seed)
    calls.check(function(*tensors(given)), calls.expected(cases, *given), torch.Tensor)


def test_the_cases_hold_every_operator():
    assert {*OPERATORS} <= {*calls.EVERY}


def test_every_call_compiles_whole_with_dynamic_shapes():
    function = compiled(calls.ours(calls.EVERY), dynamic=True)
    check(function, calls.EVERY, 4, 6)
    with torch.compiler.set_stance("fail_on_recompile"):
        check(function, calls.EVERY, 5, 7)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_an_operator_or_a_fused_function_compiles_by_itself(backend):
    x = torch.tensor([0.1, 0.3, 5], dtype=torch.bfloat16)
    same(compiled(ac.less, backend)(x, 0.3), x < 0.3)
    same(compiled(fuse(lambda x: x + x), backend)(x), x + x)
    same(compiled(fuse(lambda x: x.max(dim=0)), backend)(x).indices, torch.tensor(2))
    same(compiled(ac.allclose, backend)(x, x), torch.tensor(True))


def test_inductor_takes_results_of_any_layout_and_length():
    def function(x):
        doubled = ac.add(x.T, x.T)
        return doubled, ac.filter(doubled, ac.greater(x.T, 4))

    x = torch.arange(12.0).reshape(3, 4)
    same(compiled(function, "inductor")(x), (2 * x.T, 2 * x.T[x.T > 4]))


def test_python_numbers_stay_weak_and_dynamic():
    fused = fuse(lambda x, limits, axis: np.count_nonzero(x > limits["low"], axis=axis))

    def function(x, real, whole, axis):
        return ac.less(x, real), ac.add(x, whole), ac.any(x, axis), fused(x, {"low": whole}, axis)

    function, x = compiled(function), torch.tensor([[0.1, 0.2, 0], [0.3, 4, 0]])
    for at, real in enumerate([0.1, 0.2, 0.3, 0.4, 0.5, 0.6]):
        axis = at % 2
        with torch.compiler.set_stance("fail_on_recompile" if at > 3 else "default"):
            results = function(x, real, at, axis)
        same(results, (x < real, x + at, x.any(axis), (x > at).sum(axis)))


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_containers_keywords_and_steps_in_place(backend):
    @fuse
    def clean(batch, state, *, bounds, mode):
        keep = (batch.x > bounds.low) & (batch.x < bounds.high)
        batch.x[~keep] = 0
        batch.kept = keep
        state["seen"] += keep
        del state["old"]
        return {"mode": mode, "range": Bounds(batch.x.min(), batch.x.max()), "new": Batch(keep)}

    def function(x, state):
        batch = Batch(x)
        return clean(batch, state, bounds=Bounds(1, 5.0), mode="strict"), batch.kept

    x, seen = torch.tensor([0.5, 2, 3, 9]), torch.ones(4, dtype=torch.int32)
    state = {"seen": seen, "old": None}
    result, kept = compiled(function, backend)(x, state)
    assert (x.tolist(), seen.tolist(), [*state]) == ([0, 2, 3, 0], [1, 2, 2, 1], ["seen"])
    assert (result["mode"], result["range"].high.item()) == ("strict", 3)
    assert kept.tolist() == result["new"].x.tolist() == [False, True, True, False]


def test_an_attribute_and_an_item_are_removed():
    @fuse
    def drop(record, items):
        del record.x
        return items.pop() > record.kept

    x = torch.arange(2.0)
    record, items = Batch(x, x), [x, x + 1]
    same(compiled(lambda *given: drop(*given))(record, items), torch.ones(2, dtype=torch.bool))
    assert ([*vars(record)], len(items)) == (["kept"], 1)


def test_a_namespace_and_one_tensor_given_twice():
    @fuse
    def bump(a, b):
        a.x += 1
        return b * 2

    x = torch.zeros(3)
    same(compiled(lambda a, x: bump(a, x))(types.SimpleNamespace(x=x), x), torch.full((3,), 2.0))
    same(x, torch.ones(3))


def test_out_is_written():
    x, out = torch.tensor([1.0, 5.0]), torch.zeros(4, dtype=torch.bool)
    compiled(lambda x, out: ac.less(x, 3, out=out[::2]))(x, out)
    assert out.tolist() == [True, False, False, False]


def test_a_size_that_python_has_read_is_guarded():
    fused = fuse(lambda x: x + 1 if len(x) > 4 else x - 1)
    function = compiled(lambda x: fused(x), dynamic=True)
    for size, step in [(3, -1), (6, 1), (4, -1)]:
        same(function(torch.zeros(size)), torch.zeros(size) + step)


def test_a_changed_global_compiles_again(monkeypatch):
    fused, x = fuse(lambda x: x > LIMIT), torch.arange(4.0)
    function = compiled(lambda x: fused(x))
    same(function(x), x > 1)
    monkeypatch.setitem(globals(), "LIMIT", 2.0)
    same(function(x), x > 2)


def test_a_fused_method_follows_its_module_and_lets_it_go():
    class Gate(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.low, self.high = 0.0, torch.nn.Buffer(torch.tensor([3.0]))

        @fuse
        def inside(self, x):
            return (x > self.low) & (x < self.high)

        def forward(self, x):
            return self.inside(x)

    gate, x = Gate(), torch.arange(6.0)
    function = compiled(gate)
    same(function(x), (x > 0) & (x < 3))
    with torch.compiler.set_stance("fail_on_recompile"):
        same(function(x + 1), x < 2)
    gate.low = 1.0
    same(function(x), x == 2)
    gate.high += 2
    same(function(x), (x > 1) & (x < 5))
    same(torch.export.export(gate, (x,)).module()(x - 1), x > 2)
    gone = weakref.ref(gate)
    del gate, function
    torch.compiler.reset()
    gc.collect()
    assert gone() is None


@pytest.mark.parametrize("way", ["cell", "global", "attribute", "new object"])
def test_an_assignment_in_the_compiled_code_is_seen_or_refused(way, monkeypatch):
    class Settings:
        limit = 0.0

    monkeypatch.setitem(globals(), "LIMIT", 0.0)
    limit, model = 0.0, Wrapper(Wrapper(None))
    model.function.limit = 0.0
    fused = fuse(lambda x, own: x > limit + LIMIT + model.function.limit + own.limit)

    def function(x, own):
        nonlocal limit
        global LIMIT
        if way == "cell":
            limit = 2.0
        elif way == "global":
            LIMIT = 2.0
        elif way == "attribute":
            model.function.limit = 2.0
        else:
            own = Settings()
            own.limit = 2.0
        return fused(x, own)

    x = torch.arange(4.0)
    with pytest.raises(Exception, match="assigns before the call"):
        compiled(function)(x, Settings())
    same(compiled(function, fullgraph=False)(x, Settings()), x > 2)


def test_errors_and_breaks_in_the_graph():
    x = torch.arange(6.0)
    with pytest.raises(ac.ShapeError, match=r"input1 of shape \(6,\)"):
        compiled(lambda x: ac.less(x, x[:2]), fullgraph=False)(x)
    with pytest.raises(Exception, match=r"ShapeError: input1 of shape \(6,\)"):
        compiled(lambda x: ac.less(x, x[:2]))(x)
    with pytest.raises(ac.DivisionByZeroError):
        compiled(lambda k: ac.divide(7, k, "floor"))(x.int())

    def broken(x):
        rows = fuse(lambda x: x[x > 3])(x + 1)
        return ac.diff(x, x + 1).max_abs, rows, ac.flatnonzero(x), ac.count(np.arange(3))

    gap, rows, places, count = compiled(broken, fullgraph=False)(x)
    assert (gap, rows.tolist(), places.tolist()) == (1, [4, 5, 6], [1, 2, 3, 4, 5])
    assert not isinstance(count, torch.Tensor)
    assert count == 2


def test_a_mask_inside_a_compiled_backward_pass():
    x = torch.tensor([-1.0, 2.0], requires_grad=True)
    compiled(lambda x: (x * x * ac.greater(x, 0)).sum())(x).backward()
    assert x.grad.tolist() == [0, 4]


@pytest.mark.parametrize(
    ("order", "cases"), [("akg_compare, torch", "EVERY"), ("torch, akg_compare", "FOUND")]
)
def test_an_exported_program_runs_in_another_process(tmp_path, order, cases):
    axes = [{0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}] * 3
    module, example = Wrapper(calls.ours(getattr(calls, cases))), tensors(calls.operands(4, 6))
    program = torch.export.export(module, example, dynamic_shapes={"given": tuple(axes)})
    torch.export.save(program, tmp_path / "saved.pt2")
    code = f"""
        import sys, {order}
        assert "torch._dynamo" not in sys.modules and "jax" not in sys.modules
        from tests.interop import calls
        given = calls.operands(5, 7, seed=1)
        results = torch.export.load("{tmp_path}/saved.pt2").module()(*map(torch.tensor, given))
        calls.check(results, calls.expected(calls.{cases}, *given), torch.Tensor)
        less = torch.compile(lambda x: akg_compare.less(x, 1), fullgraph=True, backend="eager")
        print(less(torch.arange(2.0)).tolist())
    """
    assert processes.run_python(code) == "[True, False]"


def test_torch_is_never_imported_first_and_its_compiler_may_be():
    assert (
        processes.run_python("import sys, akg_compare; print({'torch', 'jax'} & {*sys.modules})")
        == "set()"
    )
    code = """
        import torch._dynamo, akg_compare as ac
        print(torch.compile(ac.count, fullgraph=True, backend="eager")(torch.arange(3)).item())
    """
    assert processes.run_python(code) == "2"


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_a_size_as_an_operand_and_a_large_table(strict):
    table = np.arange(5000.0)
    fused = fuse(lambda k, n: table[k] < n)
    module = Wrapper(lambda k: (ac.less(k, k.shape[0]), fused(k, k.shape[0])))
    shapes = {"given": ({0: torch.export.Dim.DYNAMIC},)}
    program = torch.export.export(module, (torch.arange(3),), dynamic_shapes=shapes, strict=strict)
    k = torch.arange(5) * 2
    same(program.run_decompositions().module()(k), (k < 5, k < 5))


def test_a_graph_refuses_other_dtypes_and_damaged_calls():
    from torch.fx.experimental.proxy_tensor import make_fx

    graph = make_fx(lambda x: ac.less(x, 1))(torch.zeros(3))
    with pytest.raises(ac.DTypeError, match="traced for float32"):
        graph(torch.zeros(3, dtype=torch.int8))
    for call in ("", "[2, null]", '[1, ["eval", "1"]]'):
        with pytest.raises(ac.FormatError):
            torch.ops.akg_compare.run(call, [torch.zeros(3)])


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("way", ["real", "pre_dispatch", "symbolic", "jit"])
def test_a_recorded_graph_has_no_frozen_mask(way):
    from torch.fx.experimental.proxy_tensor import make_fx

    if way == "jit" and not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no TorchScript")

    def function(x):
        return ac.less(x, 1.0), ac.allclose(x, 0.0)

    # With plans, the C dispatcher could answer without torch hearing of it.
    function(example := torch.zeros(3))
    options = {"pre_dispatch": True} if way == "pre_dispatch" else {"tracing_mode": way}
    graph = (
        torch.jit.trace(function, example)
        if way == "jit"
        else make_fx(function, **options)(example)
    )
    x = torch.tensor([2.0, 0, 5])
    same(graph(x), (x < 1, torch.tensor(False)))


def test_every_sort_of_call_under_vmap():
    axes, given = calls.BATCH_AXES, calls.batches()
    results = torch.vmap(calls.ours(calls.MAPPED), axes)(*tensors(given))
    results = {name: n if isinstance(n, tuple) else (n,) for name, n in results.items()}
    calls.check(results, calls.expected_for_each(calls.MAPPED, given, axes), torch.Tensor)


def test_vmap_in_vmap_with_faults_writes_and_closures():
    x, k = torch.arange(6.0).reshape(2, 3), torch.tensor([[1, 2], [3, 0]])
    outer = torch.vmap(torch.vmap(ac.less, (None, 0)), (0, None))
    same(outer(x, x[0] * 2), x[:, None] < 2 * x[0, :, None])
    among = torch.vmap(torch.vmap(ac.isin, (None, 0)), (0, None))
    same(among(x, k), (x[:, None, :, None] == k[:, None]).any(-1))
    same(torch.vmap(lambda row: fuse(lambda t: t < row)(x[1] - 2))(x), x[1] - 2 < x)
    same(torch.vmap(ac.argmin, 1)(x - x[:, 1:2] * 2), (x - x[:, 1:2] * 2).argmin(0))
    same(torch.vmap(ac.count)(x[:0]), torch.zeros(0, dtype=torch.int64))
    with pytest.raises(ac.DivisionByZeroError):
        torch.vmap(lambda k: ac.divide(6, k, "floor"))(k)
    with pytest.raises(ac.ShapeError, match="out cannot take"):
        torch.vmap(lambda row: ac.add(row, 1, out=torch.zeros(3)))(x)

    @fuse
    def floor(row):
        row[row < 2] = 2
        return row.sum()

    assert (torch.vmap(floor)(x).tolist(), x[0].tolist()) == ([6, 12], [2, 2, 2])
    same(compiled(torch.vmap(lambda row: ac.max(row)))(x), x.amax(1))


@pytest.mark.parametrize("name", calls.FOUND)
def test_vmap_refuses_a_length_that_the_data_decides(name):
    with pytest.raises(ac.TraceError, match="vmap needs fixed sizes"):
        torch.vmap(calls.FOUND[name][0])(*tensors(calls.operands(3, 4, 6)))


@pytest.mark.filterwarnings("error::akg_compare.GradientWarning")
def test_masks_under_the_other_transforms():
    def loss(x):
        return (x * x * ac.greater(x, 0)).sum()

    func, x = torch.func, torch.tensor([-1.0, 2.0])
    assert func.grad(loss)(x).tolist() == func.jacfwd(loss)(x).tolist() == [0, 4]
    assert func.vmap(func.grad(loss))(torch.stack([x, -x])).tolist() == [[0, 4], [2, 0]]
    assert func.hessian(loss)(x).tolist() == [[0, 0], [0, 2]]
    assert func.functionalize(lambda x: loss(x.clone().add_(2)))(x) == 17
    for transform in (func.grad, func.jacfwd, lambda f: func.grad(lambda x: func.vmap(f)(x).sum())):
        with pytest.raises(ac.GradientWarning):
            transform(lambda x: ac.sum(x))(x)


def test_a_column_is_never_fixed_in_a_graph_nor_a_report():
    import pandas as pd

    x, column = torch.tensor([1.0, 2.0]), pd.Series(np.zeros(2, "float32"))
    captured = fuse(lambda a: ac.less(a, column))
    both = torch.compile(lambda a, s: ac.less(a, s) & captured(a), backend="eager")
    assert not both(x, column).any()
    column.iloc[:] = 9
    assert both(x, column).all()
    with pytest.raises(ac.DTypeError, match="traced"):
        torch.fx.experimental.proxy_tensor.make_fx(lambda a: a * ac.diff(a, x).ok)(x)


def test_a_module_whose_forward_is_fused():
    class Above(torch.nn.Module):
        limit = 1

        @fuse
        def forward(self, x):
            return x > self.limit

    assert compiled(Above())(torch.arange(3)).tolist() == [False, False, True]
