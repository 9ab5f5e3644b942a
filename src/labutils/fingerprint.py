"""A digest of a trial function, so that an edited cell never gets the old cell's numbers."""

import ast
import hashlib
import inspect
import textwrap
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

import numpy as np

from labutils.errors import LabError

_DATA = (str, bytes, int, float, type(None), range, np.generic)


def fingerprint(function: Callable[..., Any]) -> str:
    """Covers its code, and the notebook's functions and values that it names. Comments do not count."""
    parts = _describe(function, getattr(function, "__module__", ""), set())
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:16]


def _describe(value: Any, home: str, seen: set[int]) -> Iterator[str]:
    if isinstance(value, _DATA):
        yield repr(value)
    elif id(value) in seen:
        return
    elif isinstance(value, dict | list | tuple | set | frozenset | np.ndarray):
        items = sorted(value, key=repr) if isinstance(value, set | frozenset) else value
        yield f"{type(value).__name__} {len(value)}"
        for item in value.items() if isinstance(value, dict) else items:
            yield from _describe(item, home, seen | {id(value)})
    elif isinstance(value, FunctionType) and value.__module__ == home:
        tree = ast.parse(textwrap.dedent(inspect.getsource(value)))
        yield ast.unparse(tree)
        enclosed = [cell.cell_contents for cell in value.__closure__ or ()]
        scope = value.__globals__ | dict(zip(value.__code__.co_freevars, enclosed, strict=True))
        names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
        named = sorted((names - _bound_in(tree)) & scope.keys())
        used = [value.__defaults__, value.__kwdefaults__, *(scope[name] for name in named)]
        yield from _describe(used, home, seen | {id(value)})
    elif inspect.ismodule(value) or inspect.isroutine(value) or (inspect.isclass(value) and value.__module__ != home):
        yield value.__name__  # library code is covered by the run's labutils version
    else:
        raise LabError(
            f"The trial uses a {type(value).__name__} from outside itself, and a change in that would go "
            "unnoticed. Create it inside the trial, or pass plain values to measure()."
        )


def _bound_in(tree: ast.AST) -> set[str]:
    arguments = {node.arg for node in ast.walk(tree) if isinstance(node, ast.arg)}
    stored = (node for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
    return arguments | {node.id for node in stored}
