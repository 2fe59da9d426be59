"""Builds the library of a compiled kernel: its kernels, their entry, and the plain C function."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from akg_compare import runtime
from akg_compare.codegen import building, linking, nvrtc
from akg_compare.errors import OptionError
from akg_compare.export import c_entry
from akg_compare.export import header as c_interface
from akg_compare.export.interface import Interface
from akg_compare.plan.variants import Design
from akg_compare.runtime.cache import Binary
from akg_compare.runtime.targets import Target

_NATIVE = Path(runtime.__file__).with_name("native")
_FORMS = {"cpu": ("tir", "llvm", "asm"), "cuda": ("tir", "cuda", "ptx")}


def build(name: str, interface: Interface, design: Design, target: Target) -> Binary:
    """Return the library. Its notes hold its header."""
    kernels = {}
    for number, variants in enumerate(design.variants):
        for loops, choices in ((variants.dense, variants.choices), (variants.general, {})):
            symbol = c_entry.kernel_name(number, loops is variants.dense)
            kernels[symbol] = building.generate(variants.signature(loops), target, choices, symbol)
    header = c_interface.header(name, interface, target)
    modules = {symbol: each.module for symbol, each in kernels.items()}
    notes = {symbol: each.notes for symbol, each in kernels.items()}
    parts = ['#include "interface.h"', *declarations(modules, target)]
    if target.kind == "cpu":
        parts.append("AKG_PUBLIC __typeof__(akg_run) *akg_runner = akg_own_run;")
    parts.append(c_entry.entry(interface, design, notes, target.kind == "cuda"))
    parts.append(c_interface.function(name, interface, target))
    # Several exports can share a program: each keeps its symbols to itself and binds to its own.
    symbols = f"{{ global: {name}; akg_entry; akg_runner; local: *; }};"
    sources = {"interface.h": header, "export.c": "\n".join(parts), "symbols": symbols}
    flags = [f"-Wl,--version-script=symbols,-soname,lib{name}.so"]
    return Binary(link(target, list(modules.values()), sources, flags), {"header": header})


def declarations(modules: dict[str, Any], target: Target) -> list[str]:
    """Return the C that includes `export.h` and declares these kernels, or embeds them for CUDA."""
    if target.kind == "cpu":
        return [
            '#include "export.h"',
            *(f"int32_t {name}(int64_t *, int64_t, int64_t);" for name in modules),
        ]
    opening = [f"#define AKG_OWN_CUDA {target.name.removeprefix('sm_')}", '#include "export.h"']
    return opening + [_gpu_code(name, module, target) for name, module in modules.items()]


def link(target: Target, modules: list[Any], sources: dict[str, str], flags: list[str]) -> bytes:
    """Link kernels and C with our own runtime, so that the library needs no other."""
    is_cuda = target.kind == "cuda"
    support = (
        "export.h",
        "driver.h",
        "runner.h",
        "features.c",
        "driver.c" if is_cuda else "runner.c",
    )
    sources = sources | {name: (_NATIVE / name).read_text() for name in support}
    flags = [
        "-O1",
        "-w",
        "-D_GNU_SOURCE",
        "-ffp-contract=off",
        "-pthread",
        "-ldl",
        "-Wl,-Bsymbolic",
        *flags,
    ]
    return linking.link(target.machine, [] if is_cuda else modules, sources, flags)


def source(design: Design, target: Target, form: str) -> str:
    """Return the code of the kernels for dense operands, in one of the target's forms."""
    if form not in _FORMS[target.kind]:
        raise OptionError(
            f"a {target.kind} kernel has no {form!r} source; use {', '.join(_FORMS[target.kind])}"
        )
    texts = []
    for number, variants in enumerate(design.variants):
        name = f"kernel{number or ''}"
        tir, module, _ = building.generate(
            variants.signature(variants.dense), target, variants.choices, name
        )
        if form == "tir":
            texts.append(tir.script())
        elif target.kind == "cpu":
            texts.append(module.inspect_source("ll" if form == "llvm" else "s"))
        else:
            code = nvrtc.source_of(module)
            texts.append(code if form == "cuda" else nvrtc.compile_source(code, target.name).ptx)
    return "\n".join(texts)


def _gpu_code(symbol: str, module: Any, target: Target) -> str:
    cubin, ptx, _ = nvrtc.compile_source(nvrtc.source_of(module), target.name)
    images = (
        f"static _Alignas(16) const unsigned char {symbol}_{form}[] = "
        f"{{{','.join(map(str, content))}}};"
        for form, content in (("cubin", cubin), ("ptx", ptx.encode() + b"\0"))
    )
    return "\n".join(
        [*images, f'static akg_gpu {symbol} = {{"{symbol}", {{{symbol}_cubin, {symbol}_ptx}}}};']
    )
