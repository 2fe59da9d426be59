"""Finds a function's syntax tree, and compiles a changed one in the same surroundings."""

import __future__

import ast
import contextlib
import copy
import functools
import linecache
import warnings
from collections.abc import Callable, Iterator
from types import CodeType

Definition = ast.FunctionDef | ast.Lambda

_FUTURES = __future__.annotations.compiler_flag


def recompiled(
    code: CodeType, module: dict[str, object], change: Callable[[Definition], None]
) -> CodeType | None:
    """Return the code after a change to its tree, or None if no source compiles to this code."""
    with contextlib.suppress(SyntaxError, ValueError, RecursionError), warnings.catch_warnings():
        # Python gave them when it first compiled the file.
        warnings.simplefilter("ignore")
        text = "".join(linecache.getlines(code.co_filename, module))
        tree, whole = _parsed(text, code.co_filename, code.co_flags & _FUTURES)
        for statement in (each for each in tree.body if _holds(each, code.co_firstlineno)):
            # The file may have been edited since. A notebook compiles each statement alone.
            if code not in whole and code not in _compiled([statement], code):
                continue
            statement = copy.deepcopy(statement)
            if definition := _definition(statement, code):
                change(definition)
                made = _compiled([ast.fix_missing_locations(statement)], code)
                return next((each for each in made if _is_changed(each, code)), None)
    return None


@functools.lru_cache(maxsize=16)
def _parsed(text: str, file: str, flags: int) -> tuple[ast.Module, set[CodeType]]:
    tree = ast.parse(text, file)
    return tree, {*_inside(compile(tree, file, "exec", flags, dont_inherit=True))}


def _compiled(body: list[ast.stmt], like: CodeType) -> list[CodeType]:
    flags = like.co_flags & _FUTURES
    return [*_inside(compile(ast.Module(body, []), like.co_filename, "exec", flags, True))]


def _inside(code: CodeType) -> Iterator[CodeType]:
    yield code
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from _inside(each)


def _first_line(node: ast.stmt | ast.expr) -> int:
    return min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))


def _holds(statement: ast.stmt, line: int) -> bool:
    return _first_line(statement) <= line <= (statement.end_lineno or 0)


def _definition(statement: ast.stmt, code: CodeType) -> Definition | None:
    """Of several lambdas on one line, it is the innermost whose body holds all the code."""
    spans = [n for n in code.co_positions() if None not in n and n[2:] != (0, 0)]
    found = None
    for node in ast.walk(statement):
        if isinstance(node, Definition) and _first_line(node) == code.co_firstlineno:
            if getattr(node, "name", "<lambda>") != code.co_name:
                continue
            if isinstance(node, ast.FunctionDef) or (
                spans and all(_covers(node, n) for n in spans)
            ):
                found = node
    return found


def _covers(node: ast.Lambda, span: tuple[int | None, ...]) -> bool:
    body, (line, last_line, column, last_column) = node.body, span
    starts_in = (body.lineno, body.col_offset) <= (line, column)
    return starts_in and (last_line, last_column) <= (body.end_lineno, body.end_col_offset)


def _is_changed(made: CodeType, code: CodeType) -> bool:
    """Only the changed function has a variable whose name is no identifier."""
    is_marked = any(name.startswith("<") for name in made.co_varnames)
    return is_marked and (made.co_qualname, made.co_freevars) == (
        code.co_qualname,
        code.co_freevars,
    )
