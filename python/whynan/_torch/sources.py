"""Finds the user's own line on the stack, and its text."""

from __future__ import annotations

import ast
import inspect
import linecache
import os
import sys
from collections.abc import Iterator
from functools import cache, lru_cache
from itertools import islice
from types import FrameType, FunctionType
from typing import Any, Callable

import torch

from whynan import _core
from whynan._boot.facts import encodable
from whynan._process import shortened

PROXY_NAME = "<whynan>"
_PLUMBING = (
    os.path.join(os.path.dirname(torch.__file__), ""),
    os.path.join(os.path.dirname(os.path.dirname(__file__)), ""),
    "<frozen ",
)
_STANDARD_LIBRARY = os.path.join(os.path.dirname(os.__file__), "")


@cache
def is_plumbing(file: str) -> bool:
    """Whether `file` belongs to torch, to whynan or to Python itself."""
    is_installed = "/site-packages/" in file or "/dist-packages/" in file
    return file.startswith(_PLUMBING) or (file.startswith(_STANDARD_LIBRARY) and not is_installed)


class Site:
    """An instruction of the user's code: cheap to take, and turned into text only when needed."""

    __slots__ = ("call", "code", "offset")

    def __init__(self, frame: FrameType) -> None:
        self.code = frame.f_code
        self.offset = frame.f_lasti
        # Calls as if from this line, which is then the one that a warning names.
        proxy = _PROXY.replace(
            co_name=PROXY_NAME,
            co_filename=self.code.co_filename,
            co_firstlineno=frame.f_lineno or 1,
        )
        self.call: Callable[[Any, Any, Any], Any] = FunctionType(proxy, frame.f_globals)


_PROXY = (lambda function, args, kwargs: function(*args, **kwargs)).__code__
_sites = _core.Sites(
    lambda code: not is_plumbing(code.co_filename) and code.co_name != PROXY_NAME, Site
)
# The innermost place in the user's code: from a frame outwards, or from the caller's.
site_from: Callable[[FrameType | None], Site | None] = _sites.find
current_site: Callable[[], Site | None] = _sites.find


def forget_sites() -> None:
    """A site keeps its module's variables alive."""
    _sites.clear()
    source_of.cache_clear()


def users_variables() -> Iterator[tuple[str, object]]:
    """Those of the code that is running, innermost first, and of the main module."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if not is_plumbing(frame.f_code.co_filename):
            yield from _variables_of(frame)
        frame = frame.f_back
    yield from list(getattr(sys.modules.get("__main__"), "__dict__", {}).items())


def _variables_of(frame: FrameType) -> list[tuple[str, object]]:
    """Before Python 3.13, reading `f_locals` leaves a copy on the frame that keeps them alive."""
    code, scope = frame.f_code, frame.f_locals
    variables = list(scope.items())
    is_copy = type(scope) is dict and code.co_flags & inspect.CO_OPTIMIZED
    # Beyond the frame, `scope` and the argument, a debugger or a caller of `locals()` holds it.
    if is_copy and frame.f_trace is None and sys.getrefcount(scope) <= 3:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            scope.pop(name, None)
    return variables


@lru_cache(maxsize=4096)
def source_of(site: Site | None) -> _core.Source:
    if site is None:
        return _core.Source()
    code, offset = site.code, site.offset
    if sys.version_info < (3, 11):
        import dis

        lines = [line for start, line in dis.findlinestarts(code) if start <= offset]
        return source_at(code.co_filename, lines[-1] if lines else code.co_firstlineno)
    line, last_line, begin, end = next(islice(code.co_positions(), max(offset, 0) // 2, None))
    source = source_at(code.co_filename, line or code.co_firstlineno)
    source.begin = begin or 0
    source.end = (end or 0) if line == last_line else len(source.text.encode())
    return source


def source_at(file: str, line: int) -> _core.Source:
    text = linecache.getline(file, line).rstrip("\r\n")
    return _core.Source(file=encodable(shortened(file)), line=line, text=encodable(text))


def callee_at(site: Site | None) -> str:
    """`critic` for `critic(x)`; empty when the call is not that plain."""
    source = source_of(site)
    name = source.text.encode()[source.begin : source.end].decode(errors="replace").split("(")[0]
    name = name.removeprefix("self.")
    return name if all(part.isidentifier() for part in name.split(".")) else ""


def statement_at(file: str, line: int) -> tuple[int, int]:
    """The first and last line of the statement, or of the header of the block, at `line`."""
    return _statements_of("".join(linecache.getlines(file))).get(line, (line, line))


@lru_cache(maxsize=32)
def _statements_of(text: str) -> dict[int, tuple[int, int]]:
    try:
        tree = ast.parse(text)
    except (SyntaxError, ValueError):
        return {}
    spans: dict[int, tuple[int, int]] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.stmt):
            body = getattr(node, "body", None)
            last = body[0].lineno - 1 if body else node.end_lineno or node.lineno
            spans.update(dict.fromkeys(range(node.lineno, last + 1), (node.lineno, last)))
    return spans
