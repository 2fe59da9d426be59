"""JAX's dtypes and values. JAX itself names each dtype, and the rows here say what differs."""

import functools
import operator
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from akg_compare import dtypes
from akg_compare.frontend.annotated.value import COMPARING, JOINING, Step
from akg_compare.frontend.libraries import rehearsal
from akg_compare.frontend.libraries.rehearsal import Model, Question
from akg_compare.frontend.libraries.shared import (
    OPERATORS,
    converted,
    refuse,
    remainder,
    with_converted,
)
from akg_compare.frontend.spellings.common import by_element, cast, dtype_of, store, typed
from akg_compare.frontend.table import SPELLINGS, words
from akg_compare.frontend.tracing import trace
from akg_compare.frontend.values import Traced, array, is_python, library_of, lift, plain
from akg_compare.ir import numerics
from akg_compare.ir.conversions import NARROW_FLOATS
from akg_compare.ir.ops import Op
from akg_compare.ir.shapes import sizes

_refuse = functools.partial(refuse, "JAX")


def apply(step: Step) -> Any:
    if step.op == "_augmented":
        step = Step.of("._operator", step.given, {})
    if step.op in ("_set_item", "fill"):
        store(step.given[0], lift(step.given[0]))
    is_own = step.name != "._round" and not step.name.startswith("tensor.")
    if is_own and step.op in _RULES and (step.op, len(step.given)) != ("where", 1):
        dtype, is_weak = _type(step)
        result = cast(_RULES[step.op](step, dtype), dtype)
        result._is_weak = is_weak
        return result
    if step.op in _REFUSED or step.name == "._round":
        _refuse(step.op)
    if step.op in ("nonzero", "where"):
        step = step.each(_flushed)
    return _held(step.run(), step.given[0])


def _held(result: Any, source: Any) -> Any:
    """Return what a step moved or found, in the dtype that JAX holds it in."""
    if isinstance(result, tuple | list):
        return type(result)(_held(each, source) for each in result)
    if type(result) is not Traced or is_python(result):
        return result
    dtype = _canonical(dtype_of(result))
    result = result if dtype == dtype_of(result) else cast(result, dtype)
    result._is_weak = library_of(source).is_weak and dtype == dtype_of(source)
    return result


def _canonical(dtype: str) -> str:
    return dtypes.name_of(sys.modules["jax"].dtypes.canonicalize_dtype(dtypes.to_numpy(dtype)))


def _ask(asked: Question) -> tuple[str, bool]:
    jax, models = sys.modules["jax"], list[Any]()

    def spec(model: Model) -> None:
        dtype = dtypes.to_numpy(_canonical(model.dtype))
        models.append(jax.ShapeDtypeStruct((1,) * model.rank, dtype, weak_type=model.is_weak))

    def on(*arrays: Any) -> Any:
        rest = iter(arrays)
        return asked.asked(lambda _: next(rest))

    asked._replace(function=lambda *_, **__: None).asked(spec)
    found = jax.eval_shape(on, *models)
    return dtypes.name_of(found.dtype), found.weak_type


def _type(step: Step, function: Any = None) -> tuple[str, bool]:
    """Return the dtype that JAX gives, and whether that is weak. It raises where JAX does."""
    jax, own = sys.modules["jax"], step.name.rpartition(".")[2]
    function = function or (OPERATORS[step.op] if own == "_operator" else getattr(jax.numpy, own))
    if step.op in _FROM_SHAPES and step.op != "arange":
        step = step.on((1,))
    operands = (
        1 if step.op in JOINING or _RULES.get(step.op) in (_reduced, _astype, _round) else None
    )
    asked = rehearsal.question(function, step, operands)
    settings = jax.config.jax_enable_x64, jax.config.jax_numpy_dtype_promotion
    return rehearsal.answer("JAX", _ask, asked, settings)


class _Habits(NamedTuple):
    """What XLA does with one dtype on this device, and so what JAX gives."""

    flushes_subnormals: bool
    are_subnormals_false: bool
    multiplies_by_reciprocal: bool
    selects_by_mask: bool
    # A wider float that divides or is divided is not rounded to this dtype first.
    keeps_excess_precision: bool
    # Those of a GPU's inexact instructions that it uses. XLA's flags can turn them off.
    rough: tuple[Op, ...]


def _platform() -> str | None:
    """Return where JAX would run the step, or None for its default device."""
    facts = trace().facts
    if facts.is_lazy or facts.is_compiled or "jax" not in (n.name for n in facts.libraries):
        return None
    return "cpu" if facts.is_on_host else "gpu"


def _habits(dtype: str) -> _Habits:
    return _probed(dtype, _platform())


@functools.cache
def _probed(dtype: str, platform: str | None) -> _Habits:
    jax, kind = sys.modules["jax"], dtypes.to_numpy(dtype)
    least, values = np.nextafter(kind.type(0), kind.type(1)), np.arange(1, 99).astype(kind)
    with jax.ensure_compile_time_eval(), jax.default_device(platform and jax.devices(platform)[0]):
        tiny, nan = (jax.numpy.asarray([each] * 2, kind) for each in (least, np.nan))
        held = jax.numpy.asarray(values)
        found = tiny == 0, tiny.astype(bool), held / 3, nan * (nan < 0), held % 0.1
        ratios, roots = np.asarray(held / held[::-1]), np.asarray(jax.numpy.sqrt(held))
    is_zero, is_true, thirds, masked, rests = map(np.asarray, found)
    is_exact = np.array_equal(thirds, values / kind.type(3))
    is_rounded = np.array_equal(rests, values % kind.type(0.1))
    errs = {Op.DIV_FULL: ratios != values / values[::-1], Op.SQRT_APPROX: roots != np.sqrt(values)}
    rough = tuple(op for op, each in errs.items() if platform == "gpu" and each.any())
    return _Habits(is_zero[0], not is_true[0], not is_exact, masked[0] == 0, not is_rounded, rough)


def _rough(op: Op, exact: Callable[..., Any], *operands: Any) -> Any:
    """On a GPU, XLA divides and takes roots with instructions that are a step or two off."""
    dtype = dtype_of(operands[0])
    if dtype not in (*NARROW_FLOATS, "float32") or op not in _habits("float32").rough:
        return exact(*operands)
    wide = (cast(each, "float32") for each in operands)
    return cast(by_element(functools.partial(numerics.of_floats, op), *wide), dtype)


_divided = functools.partial(_rough, Op.DIV_FULL, operator.truediv)


def _reciprocal(value: Any) -> Any:
    return _divided(typed(1, dtype_of(value)), value)


def _flushed(value: Any) -> Any:
    if not isinstance(value, Traced) or (dtype := dtype_of(value)) not in dtypes.FLOATS:
        return value
    if dtype in dtypes.FLOAT8 or not _habits(dtype := _canonical(dtype)).flushes_subnormals:
        return value
    tiny = float(sys.modules["jax"].numpy.finfo(dtype).tiny)
    return np.where(abs(value) < tiny, value * 0, value)


def _truth(value: Any) -> Any:
    is_float = isinstance(value, Traced) and dtype_of(value) in dtypes.FLOATS
    return _flushed(value) if is_float and _habits(dtype_of(value)).are_subnormals_false else value


def _as(step: Step, dtype: str) -> Step:
    """Return the step with its operands as a dtype, by way of those that JAX holds them in."""

    def held(value: Any) -> Any:
        if type(value) is int or value is None:
            return value
        if isinstance(value, list | tuple) or hasattr(value, "_items"):
            return [*map(held, value)]
        return typed(value, _canonical(dtype_of(value)))

    keys = [k for k, n in step.operands.items() if rehearsal.is_operand(k) and n is not None]
    keys = keys[:1] if step.op in (*JOINING, "round") else keys[step.op == "where" :]
    if (
        step.op == "power"
        and type(exponent := plain(step.given[1]) if is_python(step.given[1]) else None) is int
    ):
        step, keys = step.on(step.given[0], exponent), keys[:1]
    step = step._replace(operands=step.operands | {key: held(step.operands[key]) for key in keys})
    return with_converted(step, keys, dtype)


def _moved(step: Step, dtype: str) -> Any:
    """Return a step that does no arithmetic on floats."""
    if step.op == "abs" and dtype_of(step.given[0]) in dtypes.COMPLEX:
        _refuse("abs of complex numbers")
    if step.op == "where":
        step = step.on(_truth(step.given[0]))
    return _as(step, dtype).run()


def _arithmetic(step: Step, dtype: str) -> Any:
    if dtype in dtypes.COMPLEX and step.op not in ("add", "subtract"):
        _refuse(f"{step.op} of complex numbers")
    own = _as(step, dtype)
    is_narrow = step.op in ("divide", "remainder") and dtype in NARROW_FLOATS
    if is_narrow and _habits(dtype).keeps_excess_precision:
        pairs = zip(step.given, own.given, strict=True)
        own = _as(step.on(*(n if dtype_of(n) in dtypes.FLOATS else m for n, m in pairs)), "float32")
    if step.op == "remainder":
        return remainder(own, _flushed)
    result = _flushed(_VALUES.get(step.op, Step.run)(own.each(_flushed)))
    is_product = step.op in ("multiply", "divide") and dtype in dtypes.FLOATS
    return _masked(step, result) if is_product else result


def _compared(step: Step, _: str) -> Any:
    pair = Step.of("._operator", ["add", *step.given[:2]], {})
    dtype, _ = _type(pair, lambda *both: sys.modules["jax"].numpy.where(True, *both))
    if dtype in dtypes.COMPLEX and step.op.removeprefix("not_") != "equal":
        _refuse("the order of complex numbers")
    pair = _as(pair, dtype).each(_flushed)
    return step.on(*pair.given).run()


def _tested(step: Step, _: str) -> Any:
    return step.each(_truth).run()


def _reduced(step: Step, dtype: str) -> Any:
    x = (_truth if step.op in ("any", "all", "count") else _flushed)(step.given[0])
    if dtypes.is_inexact(dtype) and "prod" in step.op:
        _refuse(f"{step.op} of floats")
    if step.op == "cumsum" and dtypes.is_inexact(dtype):
        # It is a float sum, whose order is XLA's own.
        x = cast(cast(x, dtype), dtypes.promote(dtype, "float64"))
        return np.cumsum(x, step.option("axis", step.operands.get(1)))
    if step.op in ("std", "var", "nanstd", "nanvar") and "ddof" in step.operands:
        result = step.on(x).run()
        return np.where(np.isinf(result) & np.isfinite(x).all(), np.nan, result)
    return _flushed(cast(step.on(x).run(), dtype))


def _astype(step: Step, dtype: str) -> Any:
    """A float out of an integer's range becomes the nearest integer, and NaN becomes 0."""
    x = array(step.given[0])
    if dtype_of(x) not in dtypes.FLOATS or dtype not in dtypes.INTEGERS:
        if dtype != dtype_of(x) and "float64" in (dtype, dtype_of(x)):
            return _flushed(converted(_flushed(x), dtype))
        return converted(_truth(x) if dtype == "bool" else x, dtype)
    (low, high), wide = dtypes.integer_range(dtype), cast(x, "float64")
    inside = cast(np.where(np.isnan(wide), 0, wide), dtype)
    return np.where(wide >= float(high), high, np.where(wide <= float(low), low, inside))


def _filled(step: Step, dtype: str) -> Any:
    given = [n for key, n in step.operands.items() if key != "dtype"]
    if step.op == "arange" and any(dtypes.is_inexact(dtype_of(each)) for each in given):
        _refuse("arange of floats")
    return step.run()


def _is_broadcast(value: Any, result: Any) -> Any:
    """Say whether an operand has fewer elements than a result. Only the data may know."""
    own = trace()
    shape, full = (own.shape_of(lift(each)) for each in (value, result))
    for size, whole in zip((*[1] * (len(full) - len(shape)), *shape), full, strict=True):
        if own.is_found(whole) and str(size) == "1":
            return np.size(result) > np.size(value)
        if own.value_of(sizes.differs(size, whole), int(str(size) == "1")):
            return True
    return False


def _chosen(mask: Any, first: Any, second: Any) -> Any:
    return np.where(mask, first, second) if isinstance(mask, Traced) else first if mask else second


def _quotient(left: Any, right: Any) -> Any:
    """XLA multiplies by the reciprocal of a divisor that it broadcasts."""
    exact = _divided(left, right)
    if not _habits(dtype_of(left)).multiplies_by_reciprocal:
        return exact
    return _chosen(_is_broadcast(right, exact), left * _flushed(_reciprocal(right)), exact)


def _masked(step: Step, result: Any) -> Any:
    """XLA takes a product with a whole mask for a choice, so False times NaN is 0."""
    are_masks = [dtype_of(each) == "bool" for each in step.given]
    if are_masks not in ([True, False], [False, step.op == "multiply"]) or not any(are_masks):
        return result
    mask, other = step.given[:: 1 if are_masks[0] else -1]
    if is_python(mask) or not _habits(dtype := dtype_of(result)).selects_by_mask:
        return result
    kept = converted(other, dtype) if step.op == "multiply" else result
    chosen = _chosen(_is_broadcast(mask, result), result, np.where(mask, kept, 0))
    is_product = step.op == "multiply" or _is_broadcast(step.given[1], result)
    return _chosen(is_product, chosen, result)


def _floor_divide(step: Step) -> Any:
    left, right = step.given
    if dtype_of(left) in NARROW_FLOATS:
        _refuse(f"// of {dtype_of(left)}")
    if dtype_of(left) not in dtypes.FLOATS:
        return step.run()
    rest = np.fmod(left, right)
    whole = _flushed(_divided(np.where(right == 0, left, _flushed(left - rest)), right))
    return np.rint(np.where((rest != 0) & (np.sign(right) != np.sign(rest)), whole - 1, whole))


def _power(step: Step) -> Any:
    if (
        type(step.given[1]) is int
        and step.given[1] == -1
        and dtype_of(step.given[0]) in dtypes.FLOATS
    ):
        return _reciprocal(step.given[0])
    is_whole = type(step.given[1]) is int or not dtypes.is_inexact(dtype_of(step.given[0]))
    return step.run() if is_whole else _refuse("** with an exponent that is no Python int")


def _round(step: Step, dtype: str) -> Any:
    if plain(step.option("decimals", step.operands.get(1, 0))):
        _refuse("round with decimals")
    return step.run()


# Where JAX's values are not NumPy's, on operands of one dtype.
_VALUES: dict[str, Callable[[Step], Any]] = {
    "divide": lambda step: _quotient(*step.given),
    "floor_divide": _floor_divide,
    "power": _power,
    "sqrt": lambda step: _rough(Op.SQRT_APPROX, np.sqrt, *step.given),
    "sign": lambda step: np.where(step.given[0] == 0, step.given[0], step.run()),
}
_FROM_SHAPES = words("zeros ones full arange")
_REFUSED = words("choose compress trace put")
_RULES: dict[str, Callable[[Step, str], Any]] = {
    **dict.fromkeys(
        words("""add subtract multiply divide floor_divide remainder power square sqrt sign floor
        ceil trunc maximum minimum clip"""),
        _arithmetic,
    ),
    **dict.fromkeys(
        words("""negative abs where bitwise_and bitwise_or bitwise_xor invert left_shift
        right_shift""")
        | JOINING,
        _moved,
    ),
    **dict.fromkeys((*COMPARING, "isin", "searchsorted"), _compared),
    **dict.fromkeys(
        words("isnan isinf isfinite logical_and logical_or logical_xor logical_not"), _tested
    ),
    **dict.fromkeys(
        words("""sum prod mean std var max min argmax argmin any all count cumsum cumprod nansum
        nanmean nanmax nanmin"""),
        _reduced,
    ),
    **dict.fromkeys((*_FROM_SHAPES, "zeros_like", "ones_like", "full_like"), _filled),
    "astype": _astype,
    "round": _round,
}

_VIEWS = """reshape ravel transpose swapaxes moveaxis squeeze expand_dims flip broadcast_to roll
    tile repeat nonzero tril triu take_along_axis"""
_ALIASES = {"count": "count_nonzero", "abs": "absolute"}
for _name in (*(_ALIASES.get(each, each) for each in _RULES), *_VIEWS.split()):
    SPELLINGS[f"jnp.{_name}"] = SPELLINGS[f"np.{_name}"]._replace(group="JAX")
SPELLINGS["jnp.abs"] = SPELLINGS["jnp.absolute"]
