"""Builds the library of a compiled kernel: its kernels, their commands, and the C functions."""

import array
import functools
from collections.abc import Callable, Iterable

from tvm.runtime import Module

from akg_compare import dtypes
from akg_compare.compiler import pipeline
from akg_compare.compiler.codegen import linking, nvrtc
from akg_compare.compiler.export import header, packed
from akg_compare.compiler.export.design import Design, numbered
from akg_compare.compiler.export.interface import Interface
from akg_compare.compiler.user_te import foreign
from akg_compare.compiler.user_te.parts import Theirs
from akg_compare.ir.plan import commands, encoding, scalars, variants
from akg_compare.ir.plan.commands import Code, Command, Number, Status, at_most, compute, negation
from akg_compare.ir.plan.launching import Launchable
from akg_compare.ir.plan.steps import MAX_ELEMENTS, Signature, Step
from akg_compare.ir.shapes.dims import symbols_in
from akg_compare.runtime.cache import Binary
from akg_compare.runtime.targets import Target
from akg_compare.schedules.choices import Choices


class _Kernels:
    """A library's kernels by their symbols, and the numbers that stand for their addresses."""

    def __init__(self, target: Target) -> None:
        self._target, self._plain = target, dict[Signature, Launchable]()
        self.modules, self.addresses = dict[str, Module](), list[Command]()

    def define(self, generate: Callable[[str], Module]) -> Command:
        symbol = f"akg_kernel{len(self.modules)}"
        self.modules[symbol] = generate(symbol)
        self.addresses.append(Command())
        return self.addresses[-1]

    def of(self, step: Step, choices: Choices | None = None) -> Launchable:
        """Return a step's kernel. Steps that are alike and have no choices share one."""
        if choices is None:
            if step.signature not in self._plain:
                self._plain[step.signature] = self.of(step, Choices({}, self._target))
            return self._plain[step.signature]
        options = pipeline.Options(self._target, choices, f"akg_kernel{len(self.modules)}")
        module, launch = pipeline.generate(step.signature, options)
        return Launchable(self.define(lambda _: module), launch)


def build(name: str, design: Design) -> Binary:
    """Return the library; and its header, its choices and the values that those could have."""
    (frame, steps, commands_of), interface, target = (
        design.planned(),
        design.interface,
        design.target,
    )
    firsts, kernels, is_cuda = _choices(design), _Kernels(target), target.kind == "cuda"
    launchables: list[Launchable] = []
    for first, other, choices in zip(steps[::2], steps[1::2], firsts, strict=True):
        launchables.append(kernels.of(first, choices))
        # If the strides are known, the kernel for any others would never run.
        launchables.append(kernels.of(other) if other.condition else launchables[-1])
    theirs = functools.partial(foreign.launches, target=target, define=kernels.define)
    listed = [*commands_of(launchables, kernels.of, theirs)]
    modules, encoded = kernels.modules, encoding.encode([*frame, *kernels.addresses], listed)
    source = launcher(modules, target, len(frame), encoded)
    source += _function(name, interface, target) + packed.source(name, interface, target)
    # Several exports can share a program: each keeps its symbols to itself and binds to its own.
    public = f"{name}; __tvm_ffi_*; akg_entry; akg_runner; akg_gpu_launcher; akg_host_memory;"
    symbols = f"{{ global: {public} local: *; }};"
    text = header.header(name, interface, target, nvrtc.version() if is_cuda else None)
    sources = {"interface.h": text, "library.c": source, "symbols": symbols}
    flags = ["-Wl,--version-script=symbols", f"-Wl,-soname,lib{name}.so"]
    objects = [] if is_cuda else [*modules.values()]
    about = text, numbered([n.taken for n in firsts]), numbered([n.offered for n in firsts])
    return linking.link(target.machine, objects, sources, flags), about


def _choices(design: Design) -> list[Choices]:
    """Return the choices for the first kernel of each pass."""
    found = [Choices(each, design.target) for each in design.recorded]
    if not design.asked:
        return found
    for step, choices in zip(design.first_steps, found, strict=True):
        pipeline.run(step.signature, pipeline.Options(design.target, choices), "schedule")
    return [Choices(each, design.target) for each in design.choices([n.offered for n in found])]


def source(design: Design, form: str) -> str:
    """Return the first kernel of each pass as text, after the compiler's pass of this name."""
    pipeline.passes_up_to(design.target, form)
    texts = []
    for number, (step, choices) in enumerate(
        zip(design.first_steps, _choices(design), strict=True)
    ):
        options = pipeline.Options(design.target, choices, f"kernel{number or ''}")
        texts.append(pipeline.source(step.signature, options, form))
    for part in getattr(design.program, "parts", ()):
        texts += [foreign.source(part, design.target, form)] if isinstance(part, Theirs) else []
    return "\n".join(texts)


def launcher(modules: dict[str, Module], target: Target, count: int, encoded: bytes) -> str:
    """Return C that defines `akg_own_entry(frame)`, which runs a list of commands.

    The list's inputs are the frame's `count` numbers, then these kernels, which go by their
    symbols. For CUDA the frame goes on with a device and a stream.
    """
    lines, finds, queue = ['#include "export.h"'], [], "0"
    for place, (symbol, module) in enumerate(modules.items(), count):
        if target.kind == "cpu":
            lines.append(f"int32_t {symbol}(int64_t *, int64_t, int64_t);")
            finds.append(f"inputs[{place}] = (intptr_t){symbol};")
            continue
        cubin, ptx, _ = nvrtc.compile_source(nvrtc.source_of(module), target.name)
        for form, content in (("cubin", _c(cubin)), ("ptx", _c(ptx.encode() + b"\0"))):
            lines.append(f"static _Alignas(16) const unsigned char {symbol}_{form}[] = {content};")
        images = f"{{{symbol}_cubin, {symbol}_ptx}}"
        lines.append(f'static akg_gpu {symbol} = {{"{symbol}", {target.name[3:]}, {images}}};')
        queue = f"&(akg_queue){{frame[{count}], frame[{count + 1}]}}"
        finds.append(f"if (!status) status = akg_own_load(&{symbol}, {queue}, inputs + {place});")
    body = [
        f"static const int64_t list[] = {_c(array.array('q', encoded))};",
        f"akg_number inputs[{count + len(modules)}];",
        f"for (int place = 0; place < {count}; place++) inputs[place] = frame[place];",
        "int status = 0;",
        *finds,
        f"return status ? status : akg_own_launch(list, inputs, {queue});",
    ]
    return "\n".join([*lines, "static int akg_own_entry(int64_t *frame) {", *body, "}\n"])


def _function(name: str, interface: Interface, target: Target) -> str:
    """Return the definition of the header's function: checks, the scalars, then the entry."""
    parameters = header.parameters(interface, target)
    numbers = [Command() for each in parameters if each.number]
    given = iter(numbers)
    operands = []
    for port in interface.inputs:
        parts = [next(given) for _ in range(2 if port == "weak_complex" else 1)]
        operands.append(scalars.Scalar(port in ("weak_bool", "weak_int"), *parts))
    pointers = [operands[at].value for at in interface.arrays]
    pointers += [next(given) for _ in interface.outputs]
    named = {size: next(given) for size in interface.size_names}
    sizes = variants.Sizes(named)
    ports = zip(pointers, (*interface.arrays.values(), *interface.outputs), strict=True)
    # An output whose length the data decides is checked when it is allocated.
    fixed = [(at, sizes.dense(spec)) for at, spec in ports if symbols_in(spec.shape) <= {*named}]
    views = [view for _, view in fixed]
    holds = [at_most(0, size) for view in views for size in view.shape]
    holds += [variants.broadcasts_to(*map(sizes, pair)) for pair in interface.broadcasts]
    holds += [at_most(view.size, MAX_ELEMENTS) for view in views]
    checks = [commands.require(each, Status.BAD_SIZE) for each in holds]
    steps: list[Number] = []
    for pointer, view in fixed:
        unit = dtypes.itemsize(dtypes.part_of(view.dtype))
        is_usable = negation(compute(Code.AND, pointer, unit - 1)) * compute(Code.LESS, 0, pointer)
        steps.append(commands.require(commands.implies(view.size, is_usable), Status.BAD_POINTER))
    frame = [*pointers, *scalars.translate(interface.program, interface.scalar_terms, operands)]
    frame += named.values()
    frame += [stride for view in views[: len(interface.arrays)] for stride in view.strides]
    steps.append(commands.call(entry := Command(), 0, [*frame, *given]))
    inputs = ", ".join(each.number for each in parameters if each.number)
    lists = (encoding.encode([*numbers, entry], each) for each in (checks, steps))
    checking, running = (_c(array.array("q", each)) for each in lists)
    features = " && ".join(f'akg_cpu_has("{feature}") == 1' for feature in target.features) or "1"
    return f"""\
#include "interface.h"
AKG_PUBLIC int32_t akg_entry(int64_t *frame, int64_t task, int64_t tasks) {{
  return akg_own_entry(frame);
}}
static int akg_own_has_features(void) {{
  static _Atomic int has_features;
  return has_features || (has_features = {features});
}}
AKG_PUBLIC {header.prototype(name, parameters)} {{
  if (!akg_own_has_features()) return AKG_WRONG_CPU;
  static const int64_t checking[] = {checking}, running[] = {running};
  const akg_number inputs[] = {{{inputs}, (intptr_t)akg_entry}};
  return akg_own_launch(checking, inputs, 0) ? AKG_BAD_SIZE : akg_own_launch(running, inputs, 0);
}}
"""


def _c(numbers: Iterable[int]) -> str:
    return f"{{{','.join(map(str, numbers))}}}"
