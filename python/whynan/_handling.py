"""Reads from a program's source what it will do with a number, once that has left the framework."""

from __future__ import annotations

import ast
import linecache
import sys
from collections.abc import Iterable, Iterator
from functools import lru_cache
from types import FrameType
from typing import Callable

_FILTERS = {"isnan", "isfinite", "isna", "notna", "dropna", "nan_to_num", "masked_invalid"}
_NAN_REDUCTIONS = {f"nan{name}" for name in ("mean", "median", "sum", "min", "max", "std")}
_PRINTERS = {"print", "write", "info", "debug", "set_postfix", "set_description", "add_scalar"}
_ENDINGS = {"exit", "_exit", "quit", "abort"}
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


def filters_later(is_framework: Callable[[str], bool]) -> bool:
    """Whether a function that is running leaves NaN out, further down, and does not end at one."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        file = frame.f_code.co_filename
        if not is_framework(file) and _filters_after(file, frame.f_lineno or 0):
            return True
        frame = frame.f_back
    return False


def only_prints(file: str, line: int) -> bool:
    """Whether the statement at this line does nothing with its values but show them."""
    return any(
        isinstance(node, ast.Expr) and _name_of(node.value) in _PRINTERS and _spans(node, line)
        for node in ast.walk(_tree_of(file))
    )


@lru_cache(maxsize=256)
def _filters_after(file: str, line: int) -> bool:
    tree = _tree_of(file)
    functions = [node for node in ast.walk(tree) if isinstance(node, _FUNCTIONS)]
    around = [function for function in functions if _spans(function, line)]
    body = around[-1].body if around else tree.body
    later = [node for node in _going_on(body) if getattr(node, "lineno", 0) >= line]
    called = {_name_of(node) for node in later if getattr(node, "lineno", 0) > line}
    helpers = [each for each in functions if each.name in called and each not in around]
    return any(map(_is_filter, [*later, *(n for each in helpers for n in _going_on(each.body))]))


def _going_on(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """These nodes and all below them, without definitions, and without tests that end the work."""
    for node in nodes:
        is_check = isinstance(node, ast.If) and any(map(_ends_the_work, node.body + node.orelse))
        if not (is_check or isinstance(node, (ast.Assert, ast.ClassDef, *_FUNCTIONS))):
            yield node
            yield from _going_on(ast.iter_child_nodes(node))


def _ends_the_work(statement: ast.stmt) -> bool:
    is_exit = isinstance(statement, ast.Expr) and _name_of(statement.value) in _ENDINGS
    return is_exit or isinstance(statement, (ast.Raise, ast.Break, ast.Return))


def _is_filter(node: ast.AST) -> bool:
    if isinstance(node, ast.Compare) and isinstance(node.ops[0], (ast.Eq, ast.NotEq)):
        return ast.dump(node.left) == ast.dump(node.comparators[0])
    name = getattr(node, "attr", None) or getattr(node, "id", None)
    return name in _FILTERS or name in _NAN_REDUCTIONS


def _name_of(call: ast.AST) -> str:
    callee = call.func if isinstance(call, ast.Call) else None
    return str(getattr(callee, "attr", None) or getattr(callee, "id", ""))


def _spans(node: ast.AST, line: int) -> bool:
    return getattr(node, "lineno", line + 1) <= line <= (getattr(node, "end_lineno", None) or 0)


@lru_cache(maxsize=8)
def _tree_of(file: str) -> ast.Module:
    try:
        return ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return ast.parse("")
