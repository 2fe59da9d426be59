"""Seeded random functions with branches, breaks, aliases, writes, effects and errors."""

import random
import re

_ARRAYS, _SCALARS = "abcd", "st"
_COMMON = {
    "array": """A + A | A - A | A * S | S - A | A / 4 | -A | abs(A) | A ** 2 | A * M | A + A[0]
        | lib.where(M, A, A) | lib.where(M, A, 1.5) | lib.maximum(A, A) | A.clip(-1, S * S)
        | lib.floor(A) | lib.cos(A).round() | A[:, :1] + A | A[I] - A | helper(A, S)
        | A.reshape(-1).reshape(4, 4) | A.T | A[[3, 2, 1, 0]] | lib.zeros_like(A) | held.x
        | held.next | (A if S > 0 else A) | [n for n in (A, A)][1] | {'k': A}['k']
        | A - lib.amax(A, 1)[:, None] | A[:, order] | A[order] | (A > 0) * A @ eye""",
    "mask": "A > S | A <= A | (A > 0) & (A < 3) | ~(A == A) | lib.isfinite(A)",
    "scalar": "2 | -0.5 | 7 | A.max() | A.min() | M.sum() | A[1, 2] | float(A.max()) | len(A)",
    "index": "1 | -1 | lib.amax(A, 1).argmax() | M.sum() % 4",
}
_OWN = {
    "numpy": {
        "array": """lib.sort(A) | A.copy() | A.astype('float64') | A[::-1] | lib.asarray(A)
            | lib.clip(A, a_min=S, a_max=9) | lib.broadcast_to(A[0], (4, 4)).copy('K')""",
        "scalar": "A.size | lib.count_nonzero(M) | lib.where(M.any(), 1, 2) | lib.allclose(A, A)",
    },
    "torch": {
        "array": "A.sort()[0] | A.clone() | A.double() | A.float() | A.conj() | A.clamp(max=S)",
        "scalar": "A.numel() | A.max().item() | lib.equal(A, A)",
    },
}
_STATEMENTS = """a = A | a = A | a = A | a = A | a = a | s = S | s = S | a += A | a *= S | s += S
    | a[M] = S | a[1:] = S | a[I] = A[0] | a[0, 0] += 1 | a, a = A, A | held.x = A | log.append(A)
    | log.append(S) | lib.add(A, A, out=a) | r = a[I]; r += 1 | r = a[1:]; a += 1; s = r.max()
    | log.append(a is a) | log.append((a := A) * 2 + 1) | a = a[:3] + A | a = A[M.sum() + 4]"""
_HEADS = ["if M.any():", "if S > 1:", "for _ in range(2):", "with nothing:", "try:", "try:"]
_START = """
class Held:
    @property
    def next(self):
        self.x += 1
        return self.x

def helper(x, k):
    y = x * 2 - k
    return y if (y > 0).any() else x

def program(lib, nothing, order, eye, a, b, log):
    c, d, s, t, held = a + 1, b, 1, 2.5, Held()
    held.x = b * 1
"""


class _Writer:
    def __init__(self, seed, library):
        self.random = random.Random(seed)
        self.forms = {
            kind: [n.strip() for n in f"{forms} | {_OWN[library].get(kind, '')}".split(" | ")]
            for kind, forms in _COMMON.items()
        }

    def filled(self, form, depth):
        kinds = {"A": "array", "M": "mask", "S": "scalar", "I": "index"}
        names = {"a": _ARRAYS, "s": _SCALARS}

        def replace(found):
            if found[0] in names:
                return self.random.choice(names[found[0]])
            return self.expression(kinds[found[0]], depth)

        return re.sub(r"\b[AMSIas]\b", replace, form)

    def expression(self, kind, depth):
        if kind in ("array", "scalar") and (depth <= 0 or self.random.random() < 0.25):
            return self.random.choice(_ARRAYS if kind == "array" else _SCALARS)
        return f"({self.filled(self.random.choice([*filter(None, self.forms[kind])]), depth - 1)})"

    def statements(self, count, indent):
        for _ in range(count):
            if len(indent) > 8 or self.random.random() > 0.2:
                forms = _STATEMENTS.split(" | ")
                # The last two raise, which ends the function unless it has a handler.
                form = self.random.choice(forms if len(indent) > 4 else forms[:-2])
                yield indent + self.filled(form.strip(), 2)
                continue
            yield indent + self.filled(head := self.random.choice(_HEADS), 1)
            yield from self.statements(3, indent + "    ")
            if head == "try:":
                yield f"{indent}except Exception as error:"
                yield f"{indent}    log.append((type(error).__name__, c, s))"


def source(seed, library):
    """Returns a module whose `program` takes two arrays of 4 by 4."""
    writer = _Writer(seed, library)
    returned = writer.filled("    return a, a, s, A, held.x", 1)
    return "\n".join([_START, *writer.statements(6, "    "), returned, ""])
