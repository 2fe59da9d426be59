"""Proofs about symbolic sizes, by TVM's analyzer and the Z3 solver behind it."""

import contextlib
import time
from collections.abc import Iterator, Sequence

from tvm import te, tirx
from tvm.sym import Analyzer, ProofStrength

from akg_compare.errors import DivisionByZeroError, ShapeError, UndeterminedError
from akg_compare.ir.shapes.dims import Dim, Relation, Size
from akg_compare.te.tir.expressions import ZERO, Expr, int64

# The step limits make an answer the same on every machine. The clocks stop what steps miss.
_SOLVER_STEPS = 500_000
_REWRITE_STEPS = 20_000
_SOLVER_MILLISECONDS = 2_000
_QUESTION_SECONDS = 5.0

# The analyzer's time doubles with each division inside another, and no limit of its own stops it.
MAX_NESTED_DIVISIONS = 8

# On polynomials of high degree Z3 overruns its clock, so they get the analyzer's own rules only.
MAX_SOLVER_DEGREE = 8

# The analyzer multiplies constants in int64, so `n // 2**62 >= 4` becomes `n >= 0`, and it takes
# 2**63 - 1 for infinity. It sees only constants whose product fits these bits; Z3 sees them all.
_SAFE_BITS = 60

# What the analyzer raises when it runs out of steps or a folded constant leaves int64.
_ANALYZER_GAVE_UP = (RuntimeError, ValueError, OverflowError)

# Node constructors, unlike Python's operators, fold no constants.
_NODES = {"+": tirx.Add, "-": tirx.Sub, "*": tirx.Mul, "//": tirx.FloorDiv, "%": tirx.FloorMod}
_NODES |= {"max": tirx.Max, "min": tirx.Min}
_NODES |= {"<": tirx.LT, "<=": tirx.LE, ">": tirx.GT, ">=": tirx.GE, "==": tirx.EQ, "!=": tirx.NE}


def proves(claim: Relation, facts: Sequence[Relation] = ()) -> bool:
    """Say whether `claim` was proved for all sizes that satisfy `facts`.

    False means "not proved", which is not "proved false".
    """
    with contextlib.closing(_Knowledge([*facts, claim])) as knowledge:
        for fact in sorted(facts, key=_symbolic_divisors):
            knowledge.learn(knowledge.translate(fact, taken_as_true=True), fact)
        return knowledge.implies(knowledge.translate(claim, taken_as_true=False))


def contradiction(facts: Sequence[Relation]) -> Relation | None:
    """Return a fact that the others, or `n >= 0`, are proved to rule out; None if none is."""
    with contextlib.closing(_Knowledge(facts)) as knowledge:
        for fact in sorted(facts, key=_symbolic_divisors):
            if knowledge.implies(knowledge.translate(~fact, taken_as_true=True)):
                return fact
            knowledge.learn(knowledge.translate(fact, taken_as_true=True), fact)
    return None


def _symbolic_divisors(fact: Relation) -> int:
    """Sort the facts by this, so that the sign of a divisor is learnt before it is needed."""
    nodes = (part for part in _parts(fact.left, fact.right) if isinstance(part, Dim))
    return sum(node.operator in ("//", "%") and isinstance(node.operands[1], Dim) for node in nodes)


def _parts(*sizes: Size) -> Iterator[Size]:
    """Yield every node and leaf of these trees."""
    for size in sizes:
        yield size
        if isinstance(size, Dim):
            yield from _parts(*size.operands)


def _division_depth(size: Size) -> int:
    if not isinstance(size, Dim):
        return 0
    return (size.operator in ("//", "%")) + max(map(_division_depth, size.operands), default=0)


def _degree(size: Size) -> int:
    """Return the most symbols that multiply or divide each other in one term."""
    if not isinstance(size, Dim):
        return 0
    degrees = [_degree(operand) for operand in size.operands]
    return sum(degrees) if size.operator in ("*", "//", "%") else max(degrees, default=1)


def _largest_safe_constant(sides: Sequence[Size], degree: int) -> int:
    # A symbol that a fact binds to a constant raises it to the power of the degree.
    limit, product = 1 << (_SAFE_BITS // max(degree, 1)), 1
    for magnitude in sorted(abs(part) for part in _parts(*sides) if isinstance(part, int)):
        product *= max(magnitude, 1)
        if product > limit:
            return magnitude - 1
    return limit


def _negated(value: Expr) -> Expr:
    return tirx.Sub(ZERO, value)


class _Knowledge:
    """An analyzer and what it has been told. Each question has its own, so threads share none."""

    def __init__(self, relations: Sequence[Relation]) -> None:
        self._analyzer = Analyzer()
        self._analyzer.set_maximum_rewrite_steps(_REWRITE_STEPS)
        if self._analyzer.is_z3_enabled:
            self._analyzer.set_z3_rlimit(_SOLVER_STEPS)
            self._analyzer.set_z3_timeout_ms(_SOLVER_MILLISECONDS)
        self._deadline = time.monotonic() + _QUESTION_SECONDS
        self._scopes = contextlib.ExitStack()
        self._terms: dict[Dim, Expr] = {}
        sides = [side for relation in relations for side in (relation.left, relation.right)]
        degree = max(map(_degree, sides), default=0)
        use_solver = degree <= MAX_SOLVER_DEGREE
        self._strength = ProofStrength.SYMBOLIC_BOUND if use_solver else ProofStrength.DEFAULT
        self._largest_safe = _largest_safe_constant(sides, degree)
        self._hidden: dict[int, Expr] = {}

    def close(self) -> None:
        self._scopes.close()
        # Z3's context is this thread's: a traceback must not take the analyzer to another.
        del self._analyzer

    def implies(self, condition: Expr) -> bool:
        if time.monotonic() > self._deadline:
            return False
        self._analyzer.reset_rewrite_simplify_stats()
        try:
            return bool(self._analyzer.can_prove(condition, self._strength))
        except _ANALYZER_GAVE_UP:
            return False

    def learn(self, condition: Expr, origin: Relation | Size) -> None:
        self._analyzer.reset_rewrite_simplify_stats()
        with contextlib.suppress(*_ANALYZER_GAVE_UP):
            self._scopes.enter_context(self._analyzer.constraint_scope(condition))
            return
        raise UndeterminedError(f"{origin} is beyond the prover; use fewer or smaller terms")

    def translate(self, relation: Relation, *, taken_as_true: bool) -> Expr:
        """Return the relation in TIR. One that is taken as true has no zero divisor."""
        if max(map(_division_depth, (relation.left, relation.right))) > MAX_NESTED_DIVISIONS:
            cause = f"{relation} nests // and % more than {MAX_NESTED_DIVISIONS} deep"
            fix = "name an inner part with ac.dim, and tie the two with ac.assume(name == part)"
            raise UndeterminedError(f"{cause}; {fix}")
        sides = (self._term(side, taken_as_true) for side in (relation.left, relation.right))
        return _NODES[relation.operator](*sides)

    def _term(self, size: Size, taken_as_true: bool) -> Expr:
        if not isinstance(size, Dim):
            return int64(size) if abs(size) <= self._largest_safe else self._hide(size)
        if size not in self._terms:
            operands = [self._term(operand, taken_as_true) for operand in size.operands]
            if size.operator == "symbol":
                term = self._whole_number(size)
            elif size.operator == "broadcast":
                term = self._broadcast(size, *operands)
            elif size.operator in ("//", "%"):
                term = self._division(size, operands[0], operands[1], taken_as_true)
            else:
                term = _NODES[size.operator](*operands)
            self._terms[size] = term
        return self._terms[size]

    def _hide(self, value: int) -> Expr:
        """Stand a variable in for a constant, tied to it in a form that only Z3 reads."""
        magnitude = abs(value)
        if magnitude not in self._hidden:
            variable = te.var(f"constant{len(self._hidden)}", "int64")
            is_value = tirx.EQ(variable, int64(magnitude))
            self.learn(tirx.Or(is_value, tirx.LT(variable, ZERO)), value)
            self.learn(tirx.GT(variable, ZERO), value)
            self._hidden[magnitude] = variable
        return self._hidden[magnitude] if value > 0 else _negated(self._hidden[magnitude])

    def _whole_number(self, size: Dim) -> Expr:
        variable = te.var(f"size{len(self._terms)}", "int64")
        self.learn(tirx.GE(variable, ZERO), size)
        return variable

    def _broadcast(self, size: Dim, first: Expr, second: Expr) -> Expr:
        """Name the result and state its rule: a nested Select would double at each level."""
        result, one = self._whole_number(size), int64(1)
        is_second = tirx.And(tirx.EQ(first, one), tirx.EQ(result, second))
        second_fits = tirx.Or(tirx.EQ(second, one), tirx.EQ(second, first))
        rule = tirx.Or(is_second, tirx.And(tirx.EQ(result, first), second_fits))
        if self.implies(tirx.Not(rule)):
            cause = f"{size} has no value: its sizes can neither be equal nor be 1"
            raise ShapeError(f"{cause}; correct the shapes or the assumptions")
        self.learn(rule, size)
        return result

    def _division(self, size: Dim, dividend: Expr, divisor: Expr, taken_as_true: bool) -> Expr:
        """Divide by a positive number, the only kind that the analyzer handles."""
        written = size.operands[1]
        if isinstance(written, Dim):
            if self.implies(tirx.EQ(divisor, ZERO)):
                raise DivisionByZeroError(f"{size} divides by zero, because {written} is 0")
            above, below = (tirx.GE, tirx.LE) if taken_as_true else (tirx.GT, tirx.LT)
            positive = self.implies(above(divisor, ZERO))
            if not (positive or self.implies(below(divisor, ZERO))):
                names = ", ".join(sorted(written.symbols))
                fix = f"give the divisor's sign, as in `with ac.assume({written} > 0):`"
                raise UndeterminedError(f"{size} may divide by zero, depending on {names}; {fix}")
            self.learn((tirx.GT if positive else tirx.LT)(divisor, ZERO), size)
        else:
            positive = written > 0
        if positive:
            return _NODES[size.operator](dividend, divisor)
        flipped = _NODES[size.operator](_negated(dividend), _negated(divisor))
        return flipped if size.operator == "//" else _negated(flipped)
