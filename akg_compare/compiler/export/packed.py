"""The table by which `runtime/native/packed.c` serves calls through TVM's FFI."""

import array
from collections.abc import Iterator
from typing import NamedTuple

from akg_compare import dtypes
from akg_compare.compiler.export.interface import Interface
from akg_compare.interop import dlpack
from akg_compare.ir.faults import FAILURES
from akg_compare.ir.plan import commands, encoding, scalars, variants
from akg_compare.ir.plan.commands import Code, Command, Number, Status, compute
from akg_compare.ir.shapes.dims import Dim
from akg_compare.ir.shapes.spec import Spec
from akg_compare.runtime.targets import Target

# The checks of sizes have statuses of their own, after all of CUDA's.
_CLASH, _FIRST_CHECK = 2000, 2001
_SCALARS = {"weak_bool": ("BOOL", "a bool"), "weak_int": ("INT", "an int")}
_ERRORS: dict[int, tuple[type[Exception], str]] = {
    **{Status[fault.name]: failure for fault, failure in FAILURES.items()},
    Status.OUT_OF_MEMORY: (
        MemoryError,
        "an intermediate value could not be allocated in the call on {}; pass smaller parts",
    ),
    Status.BAD_SIZE: (
        ValueError,
        "in the call on {}, a selection has another length than what it meets, or a size does "
        "not fit a reshape, a join, a window, the k of topk or your own TE; check the sizes",
    ),
    _CLASH: (ValueError, "{} do not broadcast; on each axis give equal sizes, or 1"),
    Status.WRONG_CPU: (RuntimeError, "this CPU cannot run code for {target}; compile for its own"),
    Status.WRONG_GPU: (RuntimeError, "this GPU is older than {target}; compile for its own"),
    Status.NOT_CAPTURABLE: (
        RuntimeError,
        "the stream is being captured, and the call on {} must read back a flag or a length; "
        "call it outside the graph",
    ),
    Status.NOT_LOADED: (RuntimeError, "the stream is being captured; call it once before that"),
    Status.OK: (RuntimeError, "the call on {} failed; this is a bug in akg-compare, so report it"),
}


class Port(NamedTuple):
    """An argument, and the numbers that the list takes for it."""

    role: str
    name: str
    wanted: Spec | str
    value: Command
    shape: tuple[Command, ...] = ()
    strides: tuple[Command, ...] = ()


def ports(interface: Interface) -> Iterator[Port]:
    """Yield the arguments: the inputs, with a complex scalar as two floats, then the outputs."""
    for given, port in zip(interface.program.names, interface.inputs, strict=True):
        # A control character would end a C string, or pass for a placeholder.
        name = given if given.isprintable() else ascii(given)
        if isinstance(port, Spec):
            yield _tensor("INPUT", name, port)
            continue
        role, wanted = _SCALARS.get(port, ("FLOAT", "a float"))
        for part in (".real", ".imag") if port == "weak_complex" else ("",):
            yield Port(role, name + part, wanted, Command())
    for at, spec in enumerate(interface.outputs):
        role = "ROOM" if at in interface.found else "OUTPUT"
        yield _tensor(role, f"out{at}" if interface.is_tuple else "out", spec)


def _tensor(role: str, name: str, spec: Spec) -> Port:
    shape, strides = (tuple(Command() for _ in spec.shape) for _ in range(2))
    return Port(role, name, spec, Command(), shape, strides)


def source(name: str, interface: Interface, target: Target) -> str:
    """Return C that defines the packed entry, as `name` and as "main"."""
    taken, queue, entry = [*ports(interface)], [Command(), Command()], Command()
    inputs = [(at, port) for at, port in enumerate(taken) if port.role == "INPUT"]
    shapes = " and ".join(f"{port.name} of shape \1{at} -1" for at, port in inputs) or "scalars"
    named, checks = _checks(taken, interface, shapes)
    errors = {n: (ValueError, text) for n, (_, text) in enumerate(checks, _FIRST_CHECK)} | {
        status: (kind, text.format(shapes, target=target.name))
        for status, (kind, text) in _ERRORS.items()
    }
    steps = [commands.require(holds, n) for n, (holds, _) in enumerate(checks, _FIRST_CHECK)]

    values = (port.value for port in taken)
    operands = [
        scalars.Scalar(
            port in _SCALARS, *(next(values) for _ in range(1 + (port == "weak_complex")))
        )
        for port in interface.inputs
    ]
    frame: list[Number] = [port.value for port in taken if isinstance(port.wanted, Spec)]
    frame += scalars.translate(interface.program, interface.scalar_terms, operands)
    frame += [*named, *(stride for _, port in inputs for stride in port.strides), *queue]
    numbers = [n for port in taken for n in (port.value, *port.shape, *port.strides)]
    numbers += [*queue, entry]
    encoded = encoding.encode(numbers, [*steps, commands.call(entry, 0, frame)])

    failures = (f"{{{n:d}, {_kind(kind)}, {_text(text)}}}" for n, (kind, text) in errors.items())
    in_place = interface.writes_in_place and len(interface.outputs) == 1 and not interface.found
    return f"""\
static const akg_own_signature akg_own_table = {{
  {_text(name)}, {_text(", ".join(port.name for port in taken))},
  {target.kind == "cuda":d}, {in_place:d}, {len(taken)}, {len(numbers)},
  (const akg_own_port[]){{{", ".join(map(_row, taken))}}},
  (const akg_own_error[]){{{", ".join(failures)}}},
  (const int64_t[]){{{",".join(map(str, array.array("q", encoded)))}}},
  akg_entry, akg_own_has_features,
}};
AKG_PUBLIC int __tvm_ffi_main(void *self, const void *arguments, int32_t count, void *result) {{
  return akg_own_call_packed(&akg_own_table, arguments, count, result);
}}
AKG_PUBLIC __typeof__(__tvm_ffi_main) __tvm_ffi_{name} __attribute__((alias("__tvm_ffi_main")));
"""


def _checks(
    taken: list[Port], interface: Interface, shapes: str
) -> tuple[list[Number], list[tuple[Number, str]]]:
    """Return the named sizes, and each relation among the sizes with its error message."""
    axes = [
        (at, axis, size)
        for at, port in enumerate(taken)
        if isinstance(port.wanted, Spec) and port.role != "ROOM"
        for axis, size in enumerate(port.wanted.shape)
    ]
    firsts = {n.name: (at, axis) for at, axis, n in reversed(axes) if isinstance(n, Dim)}
    places = {name: firsts[name] for name in interface.size_names}
    named = {name: taken[at].shape[axis] for name, (at, axis) in places.items()}
    bound = ", ".join(f"{name} = \1{at} {axis}" for name, (at, axis) in places.items())
    sizes, bound = variants.Sizes(named, _CLASH), bound and f" with {bound}"

    def of_axes(role: str) -> Iterator[tuple[Number, str]]:
        for at, axis, size in axes:
            port = taken[at]
            holds = compute(Code.EQUAL, sizes(size), port.shape[axis])
            if port.role == role and holds != 1:
                cause = f"{port.name} has shape \1{at} -1, but the kernel takes {port.wanted}"
                yield holds, f"{cause}{bound}; pass that shape"

    listed, relations = set(map(str, interface.broadcasts)), []
    for own, full in interface.broadcasts:
        # A mask's size is listed both ways round, but for a 1.
        may_be_1 = str((full, own)) not in listed and str(full) != "1"
        cause = f"{shapes} do not fit: {own} must be {'1 or ' * may_be_1}{full}; reshape them"
        relations.append((variants.broadcasts_to(sizes(own), sizes(full)), cause))
    return [*named.values()], [*of_axes("INPUT"), *relations, *of_axes("OUTPUT")]


def _row(port: Port) -> str:
    fields = [f"AKG_{port.role}", _text(port.name), _text(str(port.wanted))]
    if isinstance(spec := port.wanted, Spec):
        fields += map(str, (spec.ndim, dlpack.code_of(spec.dtype), 8 * dtypes.itemsize(spec.dtype)))
    return f"{{{', '.join(fields)}}}"


def _kind(error: type[Exception]) -> str:
    """The FFI names an error's kind by Python's own class."""
    return _text(next(each for each in error.__mro__ if each.__module__ == "builtins").__name__)


def _text(text: str) -> str:
    """Return a C string, in which no character of a user's name is code."""
    spelled = (chr(n) if n == 32 or bytes([n]).isalnum() else f"\\{n:03o}" for n in text.encode())
    return f'"{"".join(spelled)}"'
