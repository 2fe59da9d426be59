"""Rewrites a function so that each block of simple statements hands its steps to a recorder.

Control flow stays as it was. A block's variables may hold lazy values while it runs, and those that
are read later get real ones at its end. So no other code ever sees a lazy value. Each block also
keeps its own statements, for when recording it has not paid.
"""

import ast
import builtins
import copy
import inspect
import itertools
from collections.abc import Iterator, Sequence
from types import CodeType

from akg_compare.frontend import bytecode
from akg_compare.frontend.stepwise.sources import Definition, recompiled
from akg_compare.frontend.table import words

# No identifier can clash with these. The constant stands for whatever makes a recorder.
_RECORDER, _MAKER = "<recorder>", "<maker of recorders>"
_BLOCK_NUMBERS = itertools.count()
SYMBOLS: dict[type, str] = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.Div: "/",
    ast.FloorDiv: "//",
    ast.Mod: "%",
    ast.Pow: "**",
    ast.MatMult: "@",
    ast.BitAnd: "&",
    ast.BitOr: "|",
    ast.BitXor: "^",
    ast.LShift: "<<",
    ast.RShift: ">>",
    ast.Invert: "~",
    ast.USub: "-",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
    ast.Eq: "==",
    ast.NotEq: "!=",
}
_STEPS = ast.BinOp | ast.UnaryOp | ast.Compare | ast.Subscript | ast.Call | ast.AugAssign
_SCOPES = (
    *(ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda),
    *(ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp),
    getattr(ast, "TypeAlias", ast.Lambda),
)
# What could tell the copy from the function. pandas, numexpr and patsy read their caller's frame.
_TELLING = {
    "can read its variables": words("""locals vars dir eval exec breakpoint set_trace f_locals query
        evaluate dmatrix dmatrices from_formula"""),
    "would miss the warnings that a kernel does not give": words("catch_warnings"),
}  # fmt: skip
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def rewritten(code: CodeType, module: dict[str, object], maker: object) -> CodeType | str:
    """Return code that calls `maker.start()` for its recorder, or else why there is none."""
    if code.co_flags & _SUSPENDS:
        return "it is a generator or a coroutine"
    names = {name for step, name in bytecode.read(code).steps if step != "LOAD_CONST"}
    for reason, telling in _TELLING.items():
        if found := names.intersection(telling):
            return f"it names `{min(found)}`, which {reason}"
    if not (made := recompiled(code, module, lambda tree: _Rewriter(tree, code).rewrite())):
        return "its source cannot be found, or has changed since it was imported"
    constants = (maker if type(n) is str and n == _MAKER else n for n in made.co_consts)
    return made.replace(co_consts=tuple(constants))


def _is_simple(node: ast.AST | None) -> bool:
    """Say whether an expression has no scope, branch or effect but those of its steps."""
    match node:
        case None | ast.Constant() | ast.Name():
            return True
        case ast.Attribute(value, name):
            # A class would mangle such a name.
            return _is_simple(value) and (not name.startswith("__") or name.endswith("__"))
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
            return type(op) in SYMBOLS and _is_simple(left) and _is_simple(right)
        case ast.UnaryOp(op, operand):
            return type(op) in SYMBOLS and _is_simple(operand)
        case ast.Call(function, arguments, keywords):
            given = (n.value if isinstance(n, ast.Starred) else n for n in arguments)
            return all(map(_is_simple, (function, *given, *(n.value for n in keywords))))
        case ast.Subscript(value, index):
            return _is_simple(value) and _is_simple(index)
        case ast.Slice(lower, upper, step):
            return all(map(_is_simple, (lower, upper, step)))
        case ast.Tuple(items) | ast.List(items):
            return all(map(_is_simple, items))
        case ast.Dict(keys, values):
            return all(isinstance(n, ast.Constant) for n in keys) and all(map(_is_simple, values))
    return False


def _is_literal(node: ast.AST) -> bool:
    return not any(isinstance(each, ast.Name | ast.Dict | ast.List) for each in ast.walk(node))


def _is_worth_recording(nodes: Sequence[ast.AST]) -> bool:
    """It takes two steps to fuse, or a call of a function that may have them."""
    every = (each for node in nodes for each in ast.walk(node))
    steps = [each for each in every if isinstance(each, _STEPS) and not _is_literal(each)]
    calls = (each.func for each in steps if isinstance(each, ast.Call))
    return len(steps) > 1 or any(not hasattr(builtins, getattr(n, "id", "")) for n in calls)


def _reads(node: ast.AST) -> Iterator[ast.Name]:
    """Yield the variables that code needs the values of. If it is simple, they come in order."""
    if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store):
        yield node
    elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
        yield node.target
    parts = [node.value, *node.targets] if isinstance(node, ast.Assign) else None
    for each in parts or ast.iter_child_nodes(node):
        yield from _reads(each)


def _bound(statement: ast.AST) -> str | None:
    match statement:
        case ast.Assign([ast.Name(name)]) | ast.AugAssign(ast.Name(name)):
            return name
    return None


def _last_field(statement: ast.stmt) -> str | None:
    """Return the field that a statement evaluates before all else, if that is simple."""
    name = "test" if isinstance(statement, ast.If) else "value"
    is_fit = isinstance(statement, ast.Assign | ast.Return | ast.Expr | ast.If)
    return name if is_fit and (value := getattr(statement, name)) and _is_simple(value) else None


def _place(node: ast.stmt | ast.expr) -> tuple[int, int]:
    return node.lineno, node.col_offset


def _name(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def _set(name: str, value: ast.expr) -> ast.expr:
    return ast.NamedExpr(ast.Name(name, ast.Store()), value)


def _ask(method: str, *arguments: ast.expr | str | int) -> ast.Call:
    given = [each if isinstance(each, ast.expr) else ast.Constant(each) for each in arguments]
    return ast.Call(ast.Attribute(_name(_RECORDER), method, ast.Load()), given, [])


def _step(place: ast.AST, method: str, *arguments: ast.expr | str) -> ast.Call:
    """The recorder gives back a callable, so that logs and warnings name the user's own frame."""
    return ast.Call(ast.copy_location(_ask(method, *arguments), place), [], [])


def _item(items: Sequence[ast.expr], place: int) -> ast.expr:
    """Evaluate them all in turn, for the value of one."""
    return ast.Subscript(ast.Tuple([*items], ast.Load()), ast.Constant(place), ast.Load())


def _raising_in_order(body: list[ast.stmt]) -> list[ast.stmt]:
    """Run the tape before an error leaves these statements, since an earlier step may have one."""
    handler = ast.ExceptHandler(
        None, None, [ast.Expr(_ask("settled", ast.Constant(None))), ast.Raise()]
    )
    return [ast.copy_location(ast.Try(body, [handler], [], []), body[0])]


class _Rewriter:
    def __init__(self, definition: Definition, code: CodeType) -> None:
        self._definition, self._reads = definition, [*_reads(definition)]
        # From Python 3.12, a comprehension's variable is listed too, and may share a name.
        outer = (n for n in ast.walk(definition) if isinstance(n, ast.Global | ast.Nonlocal))
        self._locals = {*code.co_varnames}.difference(code.co_cellvars, *(n.names for n in outer))
        # What the function does first.
        start = ast.Call(ast.Attribute(ast.Constant(_MAKER), "start", ast.Load()), [], [])
        self._first = [_set(_RECORDER, start)]
        # Where the outermost loop starts, and whether a handler could see a block half done.
        self._loop: tuple[int, int] | None = None
        self._is_guarded = False
        # The last reads of values that the block has bound, and that no later code reads.
        self._last_reads: set[ast.Name] = set()

    def rewrite(self) -> None:
        if isinstance(own := self._definition, ast.Lambda):
            value = self._within(own.body)
            own.body = _item([*self._first, value], -1)
        else:
            body = _raising_in_order(self._statements(own.body))
            own.body = [*map(ast.Expr, self._first), *body]

    def _entry(self) -> tuple[ast.expr, str]:
        """Return the test of whether a new block is recorded, and the variable that keeps it."""
        flag = f"<block {(number := next(_BLOCK_NUMBERS))}>"
        test = _set(flag, _ask("enters", number))
        if not self._loop:
            return test, flag
        # A loop over scalars cannot afford a call at each turn.
        self._first.append(_set(flag, ast.Constant(True)))
        return ast.BoolOp(ast.And(), [_name(flag), test]), flag

    def _statements(self, statements: Sequence[ast.stmt]) -> list[ast.stmt]:
        made, block = list[ast.stmt](), list[ast.stmt]()
        for each in statements:
            if self._can_be_lazy(each):
                block.append(each)
            elif _last_field(each):
                made, block = made + self._blocks([*block, each]), []
            else:
                made, block = [*made, *self._blocks(block), self._inside(each)], []
        return made + self._blocks(block)

    def _can_be_lazy(self, statement: ast.stmt) -> bool:
        match statement:
            case ast.Assign([ast.Name(name)], value) | ast.AugAssign(ast.Name(name), _, value):
                return name in self._locals and _is_simple(value)
            case ast.Assign([ast.Subscript() as target], value):
                return _is_simple(target) and _is_simple(value)
        return isinstance(statement, ast.Expr) and _is_simple(statement.value)

    def _inside(self, node: ast.AST, skipped: str | None = None) -> ast.stmt:
        """Rewrite the parts of a node that is not simple itself."""
        before = self._loop, self._is_guarded
        if isinstance(node, ast.For | ast.While):
            self._loop = self._loop or _place(node)
        guards = isinstance(node, ast.Try | ast.TryStar | ast.With | ast.ExceptHandler)
        self._is_guarded |= guards
        for name, part in () if isinstance(node, _SCOPES) else ast.iter_fields(node):
            if name in (skipped, "annotation", "pattern", "type_params"):
                continue
            if not isinstance(part, list):
                setattr(node, name, self._within(part))
            elif part and isinstance(part[0], ast.stmt):
                made = self._statements(part)
                setattr(node, name, _raising_in_order(made) if guards else made)
            else:
                setattr(node, name, [*map(self._within, part)])
        self._loop, self._is_guarded = before
        return node  # type: ignore[return-value]

    def _within(self, node: ast.expr) -> ast.expr:
        """Make a block of each simple expression in a part of a statement."""
        if not isinstance(node, ast.AST):
            return node
        is_read = isinstance(getattr(node, "ctx", ast.Load()), ast.Load)
        if not (isinstance(node, _STEPS) and is_read and _is_simple(node)):
            self._inside(node)
            return node
        if not _is_worth_recording([node]):
            return node
        (is_on, _), recorded = self._entry(), _ask("finish", self._recorded(node))
        return ast.copy_location(ast.IfExp(is_on, recorded, node), node)

    def _blocks(self, block: list[ast.stmt]) -> list[ast.stmt]:
        """Rewrite statements as one block, or as several if a handler could read their results."""
        if not block:
            return []
        field = _last_field(block[-1])
        if not field or (self._can_be_lazy(block[-1]) and not _bound(block[-1])):
            block, field = (
                [*block, ast.copy_location(ast.Expr(ast.Constant(0)), block[-1])],
                "value",
            )
        *body, last = block
        steps = [*body, value := getattr(last, field)]
        live = self._live(steps, last)
        for at, each in enumerate(body if self._is_guarded else ()):
            if isinstance(each, ast.Assign) and _bound(each) in live:
                return self._blocks(block[: at + 1]) + self._blocks(block[at + 1 :])
        if not _is_worth_recording(steps):
            return [*body, self._inside(last, field)]
        seen, live = live if self._is_guarded else set(), live - {_bound(last)}
        self._last_reads = _last_reads(steps, live)
        recorded = [ast.copy_location(self._statement(each, seen), each) for each in body]
        result = _ask("finish", self._recorded(value))
        made = _item([result, *(_set(n, _ask("value", _name(n))) for n in sorted(live))], 0)
        is_on, flag = self._entry()
        choice = ast.IfExp(_name(flag), made, value)
        setattr(last, field, ast.copy_location(choice, last))
        self._last_reads = set()
        first = ast.copy_location(ast.If(is_on, recorded or [ast.Pass()], body), block[0])
        return [first, self._inside(last, field)]

    def _live(self, steps: Sequence[ast.stmt], last: ast.stmt) -> set[str]:
        """Return the variables that these steps bind, and that later code may read."""
        if isinstance(last, ast.Return) and not self._is_guarded:
            return set()
        bound, satisfied = set[str | None](), set[ast.Name]()
        for each in steps:
            satisfied |= {n for n in _reads(each) if n.id in bound or not self._loop}
            bound.add(_bound(each))
        start = self._loop or _place(steps[0])
        later = (n for n in self._reads if n not in satisfied and _place(n) >= start)
        return {each.id for each in later if each.id in bound}

    def _statement(self, statement: ast.stmt, seen: set[str]) -> ast.stmt:
        """A handler may read `seen`, so those must not change before an earlier step has raised."""
        match statement:
            case ast.Assign([ast.Subscript(owner, index)], value):
                parts = self._recorded(value), self._recorded(owner), *self._index(index)
                return ast.Expr(_step(statement, "store", *parts))
            case ast.Assign([ast.Name(name)], value):
                made = self._recorded(value)
            case ast.AugAssign(ast.Name(name), op, value):
                made = self._recorded(value)
                made = _ask("settled", made) if name in seen else made
                made = _step(statement, "update", SYMBOLS[type(op)], _name(name), made)
            case _:
                return ast.Expr(_ask("value", self._recorded(statement.value)))  # type: ignore[attr-defined]
        return ast.Assign([ast.Name(name, ast.Store())], made)

    def _index(self, index: ast.expr) -> tuple[ast.expr, ast.expr]:
        """Return an index, and whether its numbers are the same in every call."""
        items = index.elts if isinstance(index, ast.Tuple) else [index]
        is_fixed = all(_is_literal(n) for n in items if isinstance(n, ast.Slice))
        made = [*map(self._recorded, items)]
        whole = ast.Tuple(made, ast.Load()) if isinstance(index, ast.Tuple) else made[0]
        kinds = ast.Constant(tuple(is_fixed and _is_literal(each) for each in items))  # type: ignore[arg-type]
        return whole, kinds

    def _recorded(self, node: ast.expr) -> ast.expr:
        return ast.copy_location(self._expression(node), node)

    def _expression(self, node: ast.expr) -> ast.expr:
        own = self._recorded
        match node:
            case ast.Slice(lower, upper, step):
                return _ask("slice", *(own(n or ast.Constant(None)) for n in (lower, upper, step)))
            case ast.Name(name) if node in self._last_reads:
                # Nothing stores a lazy value that nothing holds.
                return _item([_name(name), _set(name, _ask("unless_lazy", _name(name)))], 0)
            case ast.Attribute(value, name):
                return _step(node, "attribute", own(value), name)
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return _step(node, "binary", SYMBOLS[type(op)], own(left), own(right))
            case ast.UnaryOp(op, operand) if not isinstance(operand, ast.Constant):
                return _step(node, "unary", SYMBOLS[type(op)], own(operand))
            case ast.Subscript(value, index):
                return _step(node, "item", own(value), *self._index(index))
            case ast.Call():
                return ast.Call(ast.copy_location(self._prepared(node), node), [], [])
            case ast.Tuple(items) | ast.List(items) if not _is_literal(node):
                return _ask("filled", type(node)([*map(own, items)], ast.Load()))
            case ast.Dict(keys, values):
                return _ask("filled", ast.Dict(keys, [*map(own, values)]))
        return copy.copy(node)

    def _prepared(self, call: ast.Call) -> ast.Call:
        own, function = self._recorded, call.func
        if isinstance(function, ast.Attribute):
            made = _ask("call", _step(function, "method", own(function.value), function.attr))
        else:
            made = _ask("call", own(function))
        for each in call.args:
            if isinstance(each, ast.Starred):
                made.args.append(ast.Starred(_ask("settled", own(each.value)), ast.Load()))
            else:
                made.args.append(own(each))
        for named in call.keywords:
            value = own(named.value) if named.arg else _ask("settled", own(named.value))
            made.keywords.append(ast.keyword(named.arg, value))
        return made


def _last_reads(steps: Sequence[ast.stmt], live: set[str]) -> set[ast.Name]:
    found, latest = set[ast.Name | None](), dict[str, ast.Name | None]()
    for each in steps:
        latest |= {read.id: read for read in _reads(each) if read.id in latest}
        if name := _bound(each):
            found.add(latest.get(name))
            latest[name] = None
    found |= {read for name, read in latest.items() if name not in live}
    return {each for each in found if each}
