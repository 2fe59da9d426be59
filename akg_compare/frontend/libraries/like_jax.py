"""JAX's dtypes and values. JAX itself names each dtype, and the rows here say what differs."""

import functools
import operator
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from akg_compare import dtypes
from akg_compare.frontend.annotated.value import COMPARING, JOINING, TracedStep
from akg_compare.frontend.libraries import result_types, rules
from akg_compare.frontend.libraries.rules import LibraryRules, argument, converted
from akg_compare.frontend.spellings import probing
from akg_compare.frontend.spellings.common import by_element, cast, dtype_of, store, typed
from akg_compare.frontend.table import SPELLINGS, words
from akg_compare.frontend.tracing import trace
from akg_compare.frontend.values import Operand, Traced, array, is_python, library_of, lift, plain
from akg_compare.ir import numerics
from akg_compare.ir.conversions import NARROW_FLOATS
from akg_compare.ir.ops import Op
from akg_compare.ir.shapes import sizes

_RULES = LibraryRules("JAX")
_RULES.limit("arange", "of floats", rules.has_floats)
_RULES.limit("round", "with decimals", rules.has_decimals)
_RULES.limit("abs", "of complex numbers", lambda step: "complex" in dtype_of(step.given[0]))
_refuse = _RULES.refuse
_REFUSED = words("choose compress trace put")


def apply(step: TracedStep) -> object:
    if step.op == "_augmented":
        step = TracedStep.of("._operator", step.given, {})
    if step.op in ("_set_item", "fill"):
        store(step.given[0], lift(step.given[0]))
    is_own = step.name != "._round" and not step.name.startswith("tensor.")
    if is_own and step.op in _RULES and (step.op, len(step.given)) != ("where", 1):
        dtype, is_weak = _type(step)
        _RULES.check(step)
        result = cast(_RULES[step.op](step, dtype), dtype)
        result._is_weak = is_weak
        return result
    if step.op in _REFUSED or step.name == "._round":
        _refuse(step.op)
    if step.op in ("nonzero", "where"):
        step = step.each(_flushed)
    return _canonicalized(step.run(), step.given[0])


def _canonicalized(result: object, source: Operand) -> object:
    """Return a step's result in JAX's canonical dtype: 32 bits, unless x64 is on."""
    if isinstance(result, tuple | list):
        return type(result)(_canonicalized(each, source) for each in result)
    if type(result) is not Traced or is_python(result):
        return result
    dtype = _canonical(dtype_of(result))
    result = result if dtype == dtype_of(result) else cast(result, dtype)
    result._is_weak = library_of(source).is_weak and dtype == dtype_of(source)
    return result


def _canonical(dtype: str) -> str:
    return dtypes.name_of(sys.modules["jax"].dtypes.canonicalize_dtype(dtypes.to_numpy(dtype)))


def _ask(asked: result_types.Query) -> tuple[str, bool]:
    jax, specs = sys.modules["jax"], list[object]()

    def spec(model: result_types.ArrayType) -> None:
        dtype = dtypes.to_numpy(_canonical(model.dtype))
        specs.append(jax.ShapeDtypeStruct((1,) * model.rank, dtype, weak_type=model.is_weak))

    asked._replace(function=lambda *_, **__: None).call(spec)
    found = jax.eval_shape(lambda arrays: asked.call(lambda _: arrays.pop(0)), specs)
    return dtypes.name_of(found.dtype), found.weak_type


def _type(step: TracedStep, function: object = None) -> tuple[str, bool]:
    """Return the dtype that JAX gives, and whether that is weak. It raises where JAX does."""
    jax, own = sys.modules["jax"], step.name.rpartition(".")[2]
    if function is None:
        function = probing.OPERATORS[step.op] if own == "_operator" else getattr(jax.numpy, own)
    if step.op in ("zeros", "ones", "full"):
        step = step.on((1,))
    has_one_operand = step.op in (*JOINING, "astype", "round") or _RULES.get(step.op) is _reduced
    asked = result_types.query(function, step, 1 if has_one_operand else None)
    settings = jax.config.jax_enable_x64, jax.config.jax_numpy_dtype_promotion
    return result_types.answer("JAX", _ask, asked, settings)


class _Quirks(NamedTuple):
    """What XLA does with one dtype on this device, and so what JAX gives."""

    flushes_subnormals: bool
    are_subnormals_false: bool
    multiplies_by_reciprocal: bool
    selects_by_mask: bool
    # A wider float that divides or is divided is not rounded to this dtype first.
    keeps_excess_precision: bool
    # Those of a GPU's inexact instructions that it uses. XLA's flags can turn them off.
    approximate: tuple[Op, ...]


def _platform() -> str | None:
    """Return where JAX would run the step, or None for its default device."""
    facts = trace().facts
    if facts.is_lazy or facts.is_compiled or "jax" not in (n.name for n in facts.libraries):
        return None
    return "cpu" if facts.is_on_host else "gpu"


def _quirks(dtype: str) -> _Quirks:
    return _probed(dtype, _platform())


@functools.cache
def _probed(dtype: str, platform: str | None) -> _Quirks:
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
    approximate = tuple(op for op, each in errs.items() if platform == "gpu" and each.any())
    return _Quirks(
        is_zero[0], not is_true[0], not is_exact, masked[0] == 0, not is_rounded, approximate
    )


def _approximated(op: Op, exact: Callable[..., Traced], *operands: Operand) -> Traced:
    """On a GPU, XLA divides and takes roots with instructions that are an ulp or two off."""
    dtype = dtype_of(operands[0])
    if dtype not in (*NARROW_FLOATS, "float32") or op not in _quirks("float32").approximate:
        return exact(*operands)
    wide = (cast(each, "float32") for each in operands)
    return cast(by_element(functools.partial(numerics.of_floats, op), *wide), dtype)


_divided = functools.partial(_approximated, Op.DIV_FULL, operator.truediv)


def _reciprocal(value: Operand) -> Traced:
    return _divided(typed(1, dtype_of(value)), value)


def _flushed(value: Operand) -> Traced:
    if not isinstance(value, Traced) or (dtype := dtype_of(value)) not in dtypes.FLOATS:
        return value
    if dtype in dtypes.FLOAT8 or not _quirks(dtype := _canonical(dtype)).flushes_subnormals:
        return value
    tiny = float(sys.modules["jax"].numpy.finfo(dtype).tiny)
    return np.where(abs(value) < tiny, value * 0, value)


def _truth(value: Operand) -> Traced:
    is_float = isinstance(value, Traced) and dtype_of(value) in dtypes.FLOATS
    return _flushed(value) if is_float and _quirks(dtype_of(value)).are_subnormals_false else value


def _as(step: TracedStep, dtype: str) -> TracedStep:
    """Return the step with its operands as a dtype, by way of their canonical dtypes."""

    def held(value: Any) -> Operand:
        if type(value) is int or value is None:
            return value
        if isinstance(value, list | tuple) or hasattr(value, "_items"):
            return [*map(held, value)]
        return typed(value, _canonical(dtype_of(value)))

    keys = rules.operand_keys(step)
    keys = keys[:1] if step.op in (*JOINING, "round") else keys[step.op == "where" :]
    if step.op == "power" and is_python(step.given[1]) and type(n := plain(step.given[1])) is int:
        step, keys = step.on(step.given[0], n), keys[:1]
    step = rules.replaced(step, {key: held(step.operands[key]) for key in keys})
    return rules.with_converted(step, keys, dtype)


@_RULES.of("negative abs where", *JOINING)
@_RULES.of("bitwise_and bitwise_or bitwise_xor invert left_shift right_shift")
def _moved(step: TracedStep, dtype: str) -> Traced:
    """Return a step that does no arithmetic on floats."""
    if step.op == "where":
        step = step.on(_truth(step.given[0]))
    return _as(step, dtype).run()


@_RULES.of("add subtract multiply divide floor_divide remainder power square sqrt sign")
@_RULES.of("floor ceil trunc maximum minimum clip")
def _arithmetic(step: TracedStep, dtype: str) -> Traced:
    if dtype in dtypes.COMPLEX and step.op not in ("add", "subtract"):
        _refuse(f"{step.op} of complex numbers")
    own = _as(step, dtype)
    is_narrow = step.op in ("divide", "remainder") and dtype in NARROW_FLOATS
    if is_narrow and _quirks(dtype).keeps_excess_precision:
        pairs = zip(step.given, own.given, strict=True)
        own = _as(step.on(*(n if dtype_of(n) in dtypes.FLOATS else m for n, m in pairs)), "float32")
    if step.op == "remainder":
        return rules.remainder(own, _flushed)
    result = _flushed(_VALUES.get(step.op, TracedStep.run)(own.each(_flushed)))
    is_product = step.op in ("multiply", "divide") and dtype in dtypes.FLOATS
    return _masked(step, result) if is_product else result


@_RULES.of("isin searchsorted", *COMPARING)
def _compared(step: TracedStep, _: str) -> Traced:
    pair = TracedStep.of("._operator", ["add", *step.given[:2]], {})
    dtype, _ = _type(pair, lambda *both: sys.modules["jax"].numpy.where(True, *both))
    if dtype in dtypes.COMPLEX and step.op.removeprefix("not_") != "equal":
        _refuse("the order of complex numbers")
    pair = _as(pair, dtype).each(_flushed)
    return step.on(*pair.given).run()


@_RULES.of("isnan isinf isfinite logical_and logical_or logical_xor logical_not")
def _tested(step: TracedStep, _: str) -> Traced:
    return step.each(_truth).run()


@_RULES.of("sum prod mean std var max min argmax argmin any all count cumsum cumprod")
@_RULES.of("nansum nanmean nanmax nanmin")
def _reduced(step: TracedStep, dtype: str) -> Traced:
    x = (_truth if step.op in ("any", "all", "count") else _flushed)(step.given[0])
    if dtypes.is_inexact(dtype) and "prod" in step.op:
        _refuse(f"{step.op} of floats")
    if step.op == "cumsum" and dtypes.is_inexact(dtype):
        # It is a float sum, whose order is XLA's own.
        x = cast(cast(x, dtype), dtypes.promote(dtype, "float64"))
        return np.cumsum(x, argument(step, "axis", 1))
    if step.op in ("std", "var") and "ddof" in step.operands:
        result = step.on(x).run()
        return np.where(np.isinf(result) & np.isfinite(x).all(), np.nan, result)
    return _flushed(cast(step.on(x).run(), dtype))


@_RULES.of("astype")
def _astype(step: TracedStep, dtype: str) -> Traced:
    """A float out of an integer's range becomes the nearest integer, and NaN becomes 0."""
    x = array(step.given[0])
    if dtype_of(x) not in dtypes.FLOATS or dtype not in dtypes.INTEGERS:
        if dtype != dtype_of(x) and "float64" in (dtype, dtype_of(x)):
            return _flushed(converted(_flushed(x), dtype))
        return converted(_truth(x) if dtype == "bool" else x, dtype)
    (low, high), wide = dtypes.integer_range(dtype), cast(x, "float64")
    inside = cast(np.where(np.isnan(wide), 0, wide), dtype)
    return np.where(wide >= float(high), high, np.where(wide <= float(low), low, inside))


_RULES.of("zeros ones full arange zeros_like ones_like full_like round")(lambda step, _: step.run())


def _is_broadcast(value: Operand, result: Traced) -> Traced | bool:
    """Say whether an operand has fewer elements than a result. Only the data may know."""
    own = trace()
    shape, full = (own.shape_of(lift(each)) for each in (value, result))
    for size, whole in zip((*[1] * (len(full) - len(shape)), *shape), full, strict=True):
        if own.is_found(whole) and str(size) == "1":
            return np.size(result) > np.size(value)
        if own.value_of(sizes.differs(size, whole), int(str(size) == "1")):
            return True
    return False


def _chosen(mask: Operand, first: Operand, second: Operand) -> Traced:
    return np.where(mask, first, second) if isinstance(mask, Traced) else first if mask else second


def _quotient(left: Operand, right: Operand) -> Traced:
    """XLA multiplies by the reciprocal of a divisor that it broadcasts."""
    exact = _divided(left, right)
    if not _quirks(dtype_of(left)).multiplies_by_reciprocal:
        return exact
    return _chosen(_is_broadcast(right, exact), left * _flushed(_reciprocal(right)), exact)


def _masked(step: TracedStep, result: Operand) -> Traced:
    """XLA turns a product with a full-size mask into a select, so False times NaN is 0."""
    are_masks = [dtype_of(each) == "bool" for each in step.given]
    if are_masks not in ([True, False], [False, step.op == "multiply"]) or not any(are_masks):
        return result
    mask, other = step.given[:: 1 if are_masks[0] else -1]
    if is_python(mask) or not _quirks(dtype := dtype_of(result)).selects_by_mask:
        return result
    kept = converted(other, dtype) if step.op == "multiply" else result
    chosen = _chosen(_is_broadcast(mask, result), result, np.where(mask, kept, 0))
    is_product = step.op == "multiply" or _is_broadcast(step.given[1], result)
    return _chosen(is_product, chosen, result)


def _floor_divide(step: TracedStep) -> Traced:
    left, right = step.given
    if dtype_of(left) in NARROW_FLOATS:
        _refuse(f"// of {dtype_of(left)}")
    if dtype_of(left) not in dtypes.FLOATS:
        return step.run()
    rest = np.fmod(left, right)
    whole = _flushed(_divided(np.where(right == 0, left, _flushed(left - rest)), right))
    return np.rint(np.where((rest != 0) & (np.sign(right) != np.sign(rest)), whole - 1, whole))


def _power(step: TracedStep) -> Traced:
    base, exponent = step.given[:2]
    if type(exponent) is not int and dtypes.is_inexact(dtype_of(base)):
        _refuse("** with an exponent that is no Python int")
    return _reciprocal(base) if dtype_of(base) in dtypes.FLOATS and exponent == -1 else step.run()


# Where JAX's values are not NumPy's, on operands of one dtype.
_VALUES: dict[str, Callable[[TracedStep], Traced]] = {
    "divide": lambda step: _quotient(*step.given),
    "floor_divide": _floor_divide,
    "power": _power,
    "sqrt": lambda step: _approximated(Op.SQRT_APPROX, np.sqrt, *step.given),
    "sign": lambda step: np.where(step.given[0] == 0, step.given[0], step.run()),
}

_VIEWS = """reshape ravel transpose swapaxes moveaxis squeeze expand_dims flip broadcast_to roll
    tile repeat nonzero tril triu take_along_axis"""
_ALIASES = {"count": "count_nonzero", "abs": "absolute"}
for _name in (*(_ALIASES.get(each, each) for each in _RULES), *_VIEWS.split()):
    SPELLINGS[f"jnp.{_name}"] = SPELLINGS[f"np.{_name}"]._replace(group="JAX")
SPELLINGS["jnp.abs"] = SPELLINGS["jnp.absolute"]
