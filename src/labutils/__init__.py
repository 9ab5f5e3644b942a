"""Helpers for the Prompt Cache Lab notebooks: `open_run` measures, and `load_run` reads."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from labutils.common.errors import LabError
    from labutils.measure.notebook.run import open_run
    from labutils.measure.notebook.tuning import open_tuning
    from labutils.runs.saved_run import load_run

__version__ = "0.2.3"
__all__ = ["LabError", "load_run", "open_run", "open_tuning"]

_HOMES = {
    "LabError": "common.errors",
    "load_run": "runs.saved_run",
    "open_run": "measure.notebook.run",
    "open_tuning": "measure.notebook.tuning",
}


def __getattr__(name: str) -> Any:
    # Lazy, so that the command line and the clients start without pandas.
    if name in _HOMES:
        return getattr(import_module(f"labutils.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'labutils' has no attribute {name!r}")
