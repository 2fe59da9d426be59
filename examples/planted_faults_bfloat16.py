"""Plant faults in every layer of a bfloat16 model, and count those that a baseline finds.

The reference is SmolLM2-135M in float32, and the baseline is the same in bfloat16, both with eager
attention. The port has sdpa attention. Right ports that round in other ways are tried too.

    pip install '.[examples]'
    python examples/planted_faults_bfloat16.py
"""

from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from fnmatch import fnmatchcase
from typing import Any

from find_layer_bfloat16 import TEXTS, activations_of, compared, load, padded
from torch.nn import functional

import akg_compare as ac

# A glob of modules, and their new output, from the module, its input and its own output.
Change = tuple[str, Callable[[Any, Any, Any], Any]]
BATCHES = (TEXTS, ["Paris is the capital of", "1234 + 5678 ="], ["Hi", "Wie geht es dir?"])


def split_sum(module: Any, x: Any, y: Any) -> Any:
    halves = zip(x.chunk(2, -1), module.weight.chunk(2, -1), strict=True)
    return sum(functional.linear(*half) for half in halves)


def wide_norm(module: Any, x: Any, y: Any) -> Any:
    weight = module.weight.float()
    return functional.rms_norm(x.float(), weight.shape, weight, module.variance_epsilon).to(x.dtype)


def narrow_norm(module: Any, x: Any, y: Any) -> Any:
    return x * (x.square().mean(-1, keepdim=True) + module.variance_epsilon).rsqrt() * module.weight


RIGHT: dict[str, list[Change]] = {
    "sdpa attention alone": [],
    "norms that round once": [("*norm", wide_norm)],
    "norms that round at each step": [("*norm", narrow_norm)],
    "SiLU as `x * sigmoid(x)`": [("*.act_fn", lambda module, x, y: x * x.sigmoid())],
    "`down_proj` summed in two rounded halves": [("*.down_proj", split_sum)],
}
FAULTS: dict[str, Change] = {
    "GELU for SiLU": ("layers.{}.mlp.act_fn", lambda module, x, y: functional.gelu(x)),
    "scale off by 10%": ("layers.{}.self_attn.o_proj", lambda module, x, y: y * 1.1),
}


def changed(port: Any, batch: Any, changes: Iterable[Change]) -> ac.Recording:
    with ExitStack() as hooks:
        for glob, change in changes:
            for module in (m for name, m in port.named_modules() if fnmatchcase(name, glob)):
                hook = module.register_forward_hook(lambda m, x, y, new=change: new(m, x[0], y))
                hooks.enter_context(hook)
        return activations_of(port, batch)


def main() -> None:
    reference, clean = load("float32", "eager"), load("bfloat16", "eager")
    port = load("bfloat16", "sdpa")
    batches = [*map(padded, BATCHES)]
    known = [(activations_of(reference, n), activations_of(clean, n)) for n in batches]

    print("| Right port | Names no layer | Rows that fail | Highest error ratio |")
    print("|---|---|---|---|")
    for title, changes in RIGHT.items():
        results = [
            compared(changed(port, n, changes), wanted, baseline=base, where=n["attention_mask"])
            for n, (wanted, base) in zip(batches, known, strict=True)
        ]
        quiet = f"{sum(n.first_divergence is None for n in results)} of {len(results)}"
        failing = ", ".join(str(sum(not row.ok for row in n.rows)) for n in results)
        highest = max(row.error_ratio or 0 for n in results for row in n.rows)
        print(f"| {title} | {quiet} | {failing} | {highest:.2f} |", flush=True)

    print("\n| Fault | `where` | `where` and `baseline` |\n|---|---|---|")
    batch, (expected, baseline) = batches[0], known[0]
    for title, (name, fault) in FAULTS.items():
        cells: list[Counter[str]] = [Counter(), Counter()]
        for faulty in map(name.format, range(len(port.layers))):
            actual = changed(port, batch, [(faulty, fault)])
            for cell, base in zip(cells, (None, baseline), strict=True):
                result = compared(actual, expected, baseline=base, where=batch["attention_mask"])
                named = result.first_divergence
                cell["right" if named == faulty else "other" if named else "none"] += 1
        texts = (
            f"{n['right']} of {n.total()}" + f" ({n['other']} other)" * bool(n["other"])
            for n in cells
        )
        print(f"| {title} | {' | '.join(texts)} |", flush=True)


if __name__ == "__main__":
    main()
