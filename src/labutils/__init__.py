"""Helpers for the Prompt Cache Lab notebooks: `open_run` measures, `load_run` reads."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from labutils.results import load_run
    from labutils.run import open_run

__version__ = "0.2.0"
__all__ = ["load_run", "open_run"]

_HOMES = {"load_run": "results", "open_run": "run"}


def __getattr__(name: str) -> Any:
    # Lazy, so that the command line and the clients start without pandas.
    if name in _HOMES:
        return getattr(import_module(f"labutils.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'labutils' has no attribute {name!r}")
