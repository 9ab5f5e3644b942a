"""Finds the study's notebooks."""

from collections.abc import Iterable
from pathlib import Path

from labutils.common import paths
from labutils.common.errors import LabError


def discover() -> dict[str, Path]:
    """Return the shipped notebooks and the user's numbered ones that call `open_run`, by name."""
    found: dict[str, Path] = {}
    for folder in (paths.bundled("notebooks"), paths.workspace() / "notebooks"):
        found |= {file.stem: file for file in folder.glob("[0-9][0-9]_*.ipynb") if b"open_run(" in file.read_bytes()}
    return dict(sorted(found.items()))


def pick(names: Iterable[str], among: Iterable[str]) -> list[str]:
    """Return the notebooks that the user named. `01_speedup` answers to that, to `speedup` and to `01`."""
    among = list(among)
    picked = set()
    for name in filter(None, (name.strip() for name in names)):
        wanted = name.lower().replace("-", "_").removesuffix(".ipynb")
        matches = {stem for stem in among if wanted.zfill(2) in (stem.lower(), stem[:2], stem[3:].lower())}
        if not matches:
            raise LabError(f"There is no notebook {name!r}. Pick from: {', '.join(stem[3:] for stem in among)}.")
        picked |= matches
    return sorted(picked)
