"""Writes a random program and its calls, from a seed."""

import random
import re
import warnings
from typing import NamedTuple

import numpy as np

# In a step, A and B are arrays, V any value, M a mask of A, R one of A's rows, N a length, K a
# Python number, S a slice, D an axis and T a dtype. A hole means one thing throughout its step.
# Lines that start with "=" give a new name a value.
_SHARED = {
    "views": """= A[S]; = A[..., S]; = A[None]; = A[-1]; = A[..., 0]; = A.reshape(-1); = A.ravel()
        = A.swapaxes(0, -1); = A[:, None]; = A[S, S]; = A.reshape(-1, 1); = A""",
    "arithmetic": """= A + V; = A * K; = A - V; = A > V; = abs(A); = xp.where(M, A, V); = A / 2
        = A // 3; = A.clip(0, 2); = xp.maximum(A, B); = A[1:] - A[:-1]; = A % 3; = V * V""",
    "in place": """A += W; A *= K; A -= W; A[S] = W; A[S] += K; A[M] = K; A[M] += 1; A[0] = W
        A[1:] += OWN[:-1]; A[R] = 0; A[M] = B[M]; A[...] = W; A[..., -1] *= 2; V += 1; A[R] *= 2""",
    "selections": """= A[M]; = A[R]; = A[M]; = B[M]; = A[:, A[0] > 0]; = xp.argwhere(M)
        = A[M][S]; = xp.where(M)[0]; = A[R][..., :1]""",
    "lengths": """= xp.ones(N); = xp.arange(N); = A + N; = xp.zeros((N, 2)); = N; = A * (N > 2)
        = xp.full((N,), K); = xp.ones_like(A[M]); = xp.arange(len(A[M])) + A[M]; = N * 2 - N
        = A[M] * N; = xp.zeros(A[R].shape); = A.reshape(N, 1); = A[:N]; = A.reshape(A.shape)""",
    "reductions": """= A.sum(); = A.sum(D); = A.max(); = (M).any(); = (M).sum(D); = A.argmax()
        = xp.amin(A, D); = (M).all(D); = A[M].sum(); = A - A.sum(); = A.argmin(D)""",
    "scans": "= A.cumsum(D); = (M).cumsum(0); = A[M].cumsum(0)",
    "scatters": """A[i] = K; A[i] += 1; = A[i]; = A[..., i]; A[i] = B[i]; = xp.bincount(abs(i))
        A[xp.where(R)[0]] = K; = xp.bincount(i[i > 0], minlength=2)""",
    "joins": """= xp.concat([A, B]); = xp.stack([A, B]); = xp.roll(A, 1, 0); = xp.diff(A)
        = xp.concat([A[M], B[B < 0]]); = xp.tile(A, (2,))""",
}
_OWN = {
    "numpy": {
        "views": "= A[::-1]; = A.T; = np.broadcast_to(A, (2, *A.shape)); = A.copy()",
        "arithmetic": "= A.astype(T); = A.astype(T) + B",
        "in place": "np.add(A, V, out=A); np.copyto(A, V, where=M); A[::-1] = A; A.fill(K)",
        "selections": "= np.flatnonzero(M); = np.compress(R, A, 0); = np.delete(A, 0, D)",
        "reductions": "= A.max(initial=0); = A.sum(D, keepdims=True); = A.sum(where=M)",
        "scans": "= np.maximum.accumulate(A); = np.cumsum(A)",
        "scatters": "np.add.at(A, i, 1); np.put(A, i, K); np.maximum.at(A, i, B[i]); = A.take(i)",
        "joins": "= np.pad(A, 1); = np.append(A, V); = np.repeat(A, 2, D)",
    },
    "torch": {
        "views": "= A.unsqueeze(D); = A.flatten(); = A.clone(); = A.flip(D)",
        "arithmetic": "= A.to(T); = A.float() + B; = A.masked_fill(M, K)",
        "in place": "A.add_(W); A.masked_fill_(M, K); A.clamp_(0, 2); A.copy_(W); A.zero_()",
        "selections": "= (M).nonzero(); = A.masked_select(M)",
        "reductions": "= A.max(D).values; = A.sum(D, keepdim=True); = (M).count_nonzero()",
        "scatters": "= A.index_select(0, abs(i)); = A.scatter_add(0, abs(i), B[i])",
    },
}
_WEIGHTS = {"views": 3, "in place": 4, "selections": 3, "lengths": 3, "arithmetic": 2}
# Only a program's last step rounds, so that no mask rests on the order of a sum.
_ENDINGS = ["= A / N", "= A.mean()", "= A / A.shape[-1]"]
_HOLES = {
    "M": ["A > 0", "A > 0", "A > k", "B > 0", "A != B"],
    "R": ["A > 0", "A[:, 0] > 0", "A[:, 0, 0] > 0", "B > 0", "B[:, -1] > k"],
    "N": ["len(A[M])", "len(A[M])", "len(B)", "B.shape[-1]", "len(B[B > 0])", "A[R].shape[0]"],
    "K": ["k", "k", "2", "-1", "0.5", "True"],
    "S": ["1:", ":-1", "::2", ":2", "-2:", "1:-1", "3:"],
    "D": ["0", "-1"],
    "T": ["xp.float32", "xp.int64", "xp.int32", "xp.float64", "xp.bool"],
}
# What is written, and an array's own elements. torch leaves a step undefined if they overlap.
_WRITTEN = {
    "numpy": {"W": ["V", "B[S]", "K"], "OWN": ["A"]},
    "torch": {"W": ["(V * 1)", "B[S].clone()", "K"], "OWN": ["A.clone()"]},
}
_DTYPES = ["float32"] * 12 + ["int64"] * 8 + ["float64", "int32", "uint8", "int8", "bool"]
_MOST_ELEMENTS = 100_000


class Call(NamedTuple):
    """The arguments of one call. `kept` is the share of elements that are above 0."""

    seed: int
    shape: tuple
    dtypes: tuple
    kept: float
    layout: str
    y_is: str
    k: float

    def arguments(self, library):
        """Returns new x, y, i and k; and the memory under them, gaps included."""
        rng, memory = np.random.default_rng(self.seed), []

        def array(dtype, layout):
            shape = (*self.shape[:-1], self.shape[-1] * (1 + (layout == "gaps")))
            sizes = rng.integers(1, 9, shape)
            values = np.where(
                rng.random(shape) < self.kept, sizes, (1 - sizes) * (dtype[0] in "fi")
            )
            values = values / 2 if dtype[0] == "f" else values
            memory.append(made := values.astype(dtype, order="F" if layout == "columns" else "C"))
            return {"gaps": made[..., ::2], "backwards": made[::-1]}.get(layout, made)

        x, y = array(self.dtypes[0], self.layout), array(self.dtypes[1], "rows")
        reach = min(self.shape) or 1
        memory.append(i := rng.integers(1 - reach, reach, rng.integers(2, 6)))
        if library == "torch":
            x, y, i = map(module(library).from_numpy, (x, y, i))
        y = {"x": x, "a view of x": x[...], "part of x": x[-1:]}.get(self.y_is, y)
        return (x, y, i, self.k), memory


class Program(NamedTuple):
    library: str
    lines: tuple
    calls: tuple

    @property
    def source(self):
        """It returns each value that no later line takes, or that one may change."""
        text = "\n    ".join(self.lines)
        names = re.findall(r"\b(v\d) = ", text)
        writes = " ".join(line for line in self.lines if not re.match(r"v\d = ", line))
        results = [name for name in names if text.count(name) == 1 or name in writes] or ["x"]
        body = f"{text}\n    return {', '.join(results)},"
        prefix = "np." if self.library == "numpy" else "torch."
        return f"def program(x, y, i, k):\n    {body}\n".replace("xp.", prefix)

    def function(self):
        scope = {"np": np, self.library: module(self.library)}
        exec(self.source, scope)
        return scope["program"]


def module(library):
    return __import__(library)


def plainly(function, arguments):
    """Returns what a function gives with no decorator, or what it raises."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        try:
            return function(*arguments)
        except Exception as error:
            return error


def program(library, seed):
    """Each step is drawn until the library itself runs it on most of the calls."""
    rng = random.Random(f"{library} {seed}")
    made = Program(library, (), _calls(rng, library))
    arrays, scalars, count = ["x", "x", "y"], ["k"], rng.choice([1, 1, 2, 2, 2, 3, 3, 4])
    while len(made.lines) < count:
        (kind,) = rng.choices([*_SHARED], [_WEIGHTS.get(kind, 1.5) for kind in _SHARED])
        steps = re.split(r"\s*[;\n]\s*", f"{_SHARED[kind]};{_OWN[library].get(kind, '= A')}")
        is_ending = len(made.lines) == count - 1 and rng.random() < 0.1
        # Later values are likelier, so that steps build on each other.
        likely = arrays + arrays[3:] * 2 + arrays[3:][-1:] * 4
        holes = _HOLES | _WRITTEN[library] | {"A": likely, "B": arrays, "V": arrays + scalars * 2}
        line = _filled(rng.choice(_ENDINGS if is_ending else steps), holes, rng)
        name = f"v{len(made.lines)}"
        longer = made._replace(lines=(*made.lines, f"{name} {line}" if line[0] == "=" else line))
        function = longer.function()
        found = [plainly(function, call.arguments(library)[0]) for call in made.calls]
        values = [each[-1] for each in found if not isinstance(each, Exception)]
        sizes = (np.prod(np.shape(each)) for each in values)
        if len(values) >= len(found) - 2 and max(sizes) <= _MOST_ELEMENTS:
            made = longer
            if line[0] == "=":
                (arrays if np.ndim(values[0]) else scalars).append(name)
    return made


def _filled(step, holes, rng):
    chosen = {}

    def fill(match):
        if match[0] not in chosen or match[0] == "S":
            chosen[match[0]] = pattern.sub(fill, rng.choice(holes[match[0]]))
        return chosen[match[0]]

    pattern = re.compile(rf"(?<![.\w])({'|'.join(holes)})\b")
    return pattern.sub(fill, step)


def _calls(rng, library):
    """Some calls repeat a shape with other data, so that they meet a plan that is warm."""
    rank, first = rng.choice([1] * 6 + [2] * 3 + [3]), rng.choice(_DTYPES)
    dtypes = first, rng.choice([first, rng.choice(_DTYPES)])
    numbers = rng.choice([[0, 1, 2, 3], [0, 1, 2, 3], [0.0, 0.5, 1.5, 2.0]])
    layouts = ["gaps", *["columns"] * (rank > 1), *["backwards"] * (library == "numpy")]

    def call(shape, kept, layout="rows", y_is="apart"):
        return Call(rng.getrandbits(32), shape, dtypes, kept, layout, y_is, rng.choice(numbers))

    usual, other = (tuple(rng.sample(range(3, 12), rank)) for _ in range(2))
    odd = (rng.choice([0, 1, 1, 2, 70, 2100]), *other[1:])
    y_is = rng.choice(["x", "a view of x", "part of x"]) if first == dtypes[1] else "apart"
    calls = [call(usual, 0.4), call(usual, 0.8), call(usual, 0), call(other, 1, y_is=y_is)]
    # Each new layout costs kernels, so one call has both an odd size and other strides.
    calls.append(call(rng.choice([odd, odd, other]), 0.5, rng.choice(layouts)))
    return tuple(rng.sample(calls, len(calls)))
