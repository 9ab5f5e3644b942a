"""A digest of a trial function and all that it uses, so that edited code never gets the old code's numbers."""

import ast
import dis
import hashlib
import importlib
import inspect
import math
import site
import sys
import sysconfig
import textwrap
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

import labutils
from labutils.common.errors import LabError

_DATA = (str, bytes, int, float, type(None), range, np.generic)
_CONTAINERS = (dict, list, tuple, set, frozenset, np.ndarray)
_LIBRARY_FOLDERS = [
    Path(folder).resolve()
    for folder in [
        sysconfig.get_path("stdlib"),
        *site.getsitepackages(),
        site.getusersitepackages(),
        *labutils.__path__,
    ]
]


@dataclass(frozen=True)
class Fingerprint:
    source: str  # changes with the code, and with any value that it names. Comments do not count.
    code: str  # the same, but for the values in `constants`
    constants: dict[str, bool | int | float]  # the notebook's numbers that it names, such as a parameter


def fingerprint(function: Callable[..., Any]) -> Fingerprint:
    home = getattr(function, "__module__", "")
    without_numbers = _Walk(home, sets_numbers_aside=True)
    source, code = (_digest(walk.describe(function, set())) for walk in (_Walk(home), without_numbers))
    return Fingerprint(source, code, without_numbers.numbers)


def _digest(lines: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()[:16]


class _Untracked(LabError):
    def __init__(self, value: object) -> None:
        super().__init__(
            f"The trial uses a {type(value).__name__} from outside itself, and a change in that would go "
            "unnoticed. Create it inside the trial, or pass plain values to measure()."
        )


@dataclass
class _Walk:
    """Describes a function in lines of text, following the names that it uses as far as installed libraries."""

    home: str  # the module of the trial function: the notebook
    sets_numbers_aside: bool = False
    numbers: dict[str, bool | int | float] = field(default_factory=dict)

    def describe(self, value: Any, seen: set[int], attributes: Collection[str] = ()) -> Iterator[str]:
        """Yield lines that change whenever the value does.

        `attributes` are the names that follow a dot in the code that uses it. They pick the members of a module.
        """
        if isinstance(value, _DATA):
            yield repr(value)
            return
        if id(value) in seen:
            return
        seen = seen | {id(value)}
        if isinstance(value, _CONTAINERS):
            yield from self._container(value, seen, attributes)
        elif isinstance(value, FunctionType) and self._is_users(value):
            yield from self._function(value, seen)
        elif isinstance(value, ModuleType) and _users_file(value):
            members = [vars(value)[name] for name in sorted(attributes) if name in vars(value)]
            yield from self._from_users_file(value, members, seen, attributes)
        elif inspect.isclass(value) and self._is_users(value):
            yield from self._class(value, seen)
        elif inspect.isroutine(value):
            yield from self._library_function(value, seen)
        elif inspect.ismodule(value) or inspect.isclass(value):
            yield value.__name__  # library code is covered by the run's labutils version
        else:
            raise _Untracked(value)

    def _is_users(self, definition: FunctionType | type) -> bool:
        """Return whether it was written in the notebook or in a file of the user's."""
        if isinstance(definition, type):
            module, is_generated = definition.__module__, False
        else:
            # A decorator's wrapper takes the `__module__` of what it wraps, but keeps its own globals.
            module = definition.__globals__.get("__name__", "")
            is_generated = not Path(definition.__code__.co_filename).is_file()  # as a dataclass's methods are
        return module == self.home or (_users_file(sys.modules.get(module)) is not None and not is_generated)

    def _container(self, value: Any, seen: set[int], attributes: Collection[str]) -> Iterator[str]:
        yield f"{type(value).__name__} {len(value)}"
        if isinstance(value, dict):
            value = list(value.items())
        elif isinstance(value, set | frozenset):
            value = sorted(value, key=repr)
        for item in value:
            yield from self.describe(item, seen, attributes)

    def _function(self, function: FunctionType, seen: set[int]) -> Iterator[str]:
        code = function.__code__
        tree = ast.parse(textwrap.dedent(inspect.getsource(code)))
        yield ast.unparse(tree)
        scope = {name: function.__globals__[name] for name in _global_names(code) if name in function.__globals__}
        scope |= {
            name: cell.cell_contents for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True)
        }
        module = function.__globals__.get("__name__", "")
        if self.sets_numbers_aside and module == self.home:
            for name in [name for name, value in scope.items() if _is_number(value)]:
                self.numbers[name] = np.asarray(scope.pop(name)).item()
        used = [function.__defaults__, function.__kwdefaults__, *(scope[name] for name in sorted(scope))]
        used += _users_imports(tree, function.__globals__.get("__package__"))
        attributes = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
        if module == self.home:
            yield from self.describe(used, seen, attributes)
        else:
            _refuse_if_edited_since_import(code)
            yield from self._from_users_file(sys.modules[module], used, seen, attributes)

    def _from_users_file(
        self, module: ModuleType, values: list[Any], seen: set[int], attributes: Collection[str]
    ) -> Iterator[str]:
        """Describe values from the user's file. For one that cannot be described, the whole file stands in."""
        for value in values:
            try:
                yield from list(self.describe(value, seen, attributes))
            except _Untracked:
                yield _source_of(module)
                yield from self.describe(type(value), seen)

    def _class(self, cls: type, seen: set[int]) -> Iterator[str]:
        if cls.__module__ == self.home:  # a notebook's class has no source to read
            raise _Untracked(cls)
        module = sys.modules[cls.__module__]
        yield _source_of(module)
        members = [getattr(member, "__func__", member) for member in vars(cls).values()]
        methods = [each for each in members if isinstance(each, FunctionType)]
        yield from self._from_users_file(module, [*cls.__bases__, *methods], seen, ())

    def _library_function(self, routine: Any, seen: set[int]) -> Iterator[str]:
        """Describe a library's function by its name, and by any function or object of the user's that it holds."""
        yield routine.__name__
        wrapped = inspect.unwrap(routine)
        if isinstance(wrapped, FunctionType) and self._is_users(wrapped):
            yield from self.describe(wrapped, seen)
        owner = getattr(routine, "__self__", None)
        if owner is not None and (isinstance(owner, _DATA + _CONTAINERS) or self._is_users(_class_of(owner))):
            yield from self.describe(owner, seen)


def _class_of(value: object) -> type:
    return value if isinstance(value, type) else type(value)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float | np.integer | np.floating) and math.isfinite(value)


def _users_file(module: ModuleType | None) -> Path | None:
    """Return a module's source file, unless it belongs to Python, an installed library or labutils."""
    name = getattr(module, "__file__", None) or ""
    if not name.endswith(".py"):
        return None
    file = Path(name).resolve()
    return None if any(file.is_relative_to(folder) for folder in _LIBRARY_FOLDERS) else file


def _source_of(module: ModuleType) -> str:
    return ast.unparse(ast.parse(Path(str(module.__file__)).read_bytes()))


def _with_inner_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner_code(constant)


def _global_names(code: CodeType) -> set[str]:
    """Return the global names that the code reads. The compiler has worked out the scopes, so we ask its output."""
    instructions = (each for inner in _with_inner_code(code) for each in dis.get_instructions(inner))
    return {instruction.argval for instruction in instructions if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME")}


def _users_imports(tree: ast.AST, package: str | None) -> list[Any]:
    """Return what the import statements inside a function bring in from the user's own files."""
    found: list[Any] = []
    for node in ast.walk(tree):
        with suppress(ImportError):  # the trial will report it, or has a way round it
            if isinstance(node, ast.Import):
                found += filter(_users_file, [importlib.import_module(alias.name) for alias in node.names])
            elif isinstance(node, ast.ImportFrom):
                module = importlib.import_module("." * node.level + (node.module or ""), package)
                for alias in node.names:
                    if not hasattr(module, alias.name):
                        importlib.import_module(f"{module.__name__}.{alias.name}")
                    member = getattr(module, alias.name)
                    if _users_file(member if isinstance(member, ModuleType) else module):
                        found.append(member)
    return found


def _refuse_if_edited_since_import(code: CodeType) -> None:
    """Raise if the file no longer holds this code, whose numbers would be stored under the new code's digest."""
    file = Path(code.co_filename)
    if code not in list(_with_inner_code(compile(file.read_bytes(), file, "exec", dont_inherit=True))):
        raise LabError(f"{file.name} has changed since it was imported. Restart the kernel, so that the change counts.")
