"""Tells a copy of a notebook from its original when it is run by hand. Both give `open_run` the same name."""

import os
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from labutils.analysis.claims import is_judging_notebook
from labutils.common import paths
from labutils.common.processes import PSUTIL_ERRORS


def name_and_file(given: str) -> tuple[str, Path]:
    """Return the name to file the findings under, and the notebook's file.

    The name is the file's own if this is a copy of the notebook called `given`.
    """
    running = _running_notebook()
    stem = Path(running or given).name.removesuffix(".ipynb")
    name = stem if given in stem or is_judging_notebook(given) else given
    # JupyterLab's path can be relative to its own root, but a kernel starts in the notebook's folder.
    places = [Path(running or ""), Path(f"{stem}.ipynb"), paths.workspace() / "notebooks" / f"{stem}.ipynb"]
    return name, next((place for place in places if place.is_file()), paths.bundled(f"notebooks/{name}.ipynb"))


def _running_notebook() -> str | None:
    """Return the notebook's path, where the program that started this kernel gives it away."""
    launcher: list[str] = []
    with suppress(*PSUTIL_ERRORS):
        launcher = psutil.Process(os.getppid()).cmdline()
    if any(Path(word).name == "papermill" for word in launcher[:3]):
        return next((word for word in launcher if word.endswith(".ipynb")), None)
    if "ipykernel_launcher" in launcher:  # another notebook started this one, which inherits that one's path
        return None
    namespace = vars(sys.modules["__main__"])  # VS Code and JupyterLab each leave the path here
    path = namespace.get("__vsc_ipynb_file__") or namespace.get("__session__") or ""
    return path if path.endswith(".ipynb") else None
