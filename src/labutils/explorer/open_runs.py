"""A saved run as the panels use it: read once, with a name and a sentence for each of its experiments."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from importlib.resources.abc import Traversable
from pathlib import Path

import msgspec
import pandas as pd

from labutils.common import paths
from labutils.runs import run_folder
from labutils.runs.saved_run import SavedRun, read_run


@dataclass(frozen=True)
class Experiment:
    title: str
    about: str


@dataclass
class OpenRun:
    name: str
    saved: SavedRun
    _samples: dict[str, pd.DataFrame] = field(default_factory=dict)

    @cached_property
    def notebooks(self) -> dict[str, str]:
        """The notebook that measured each experiment, by the name of its trial function."""
        users = [(name, group) for name, findings in self.saved.findings.items() for group in findings.groups.values()]
        first_user = {group.experiment: name for name, group in reversed(users)}  # notebooks can share an experiment
        return {trial.experiment: first_user.get(trial.experiment, trial.notebook) for trial in self.saved.records}

    def samples(self, experiment: str) -> pd.DataFrame:
        if experiment not in self._samples:
            self._samples[experiment] = self.saved.experiment(experiment).assign(run=self.name)
        return self._samples[experiment]

    @cached_property
    def experiments(self) -> dict[str, Experiment]:
        """Each experiment under its notebook's title and, unless it is the notebook's first, its own heading."""
        described: dict[str, Experiment] = {}
        for name, notebook in self.notebooks.items():
            findings = self.saved.findings.get(notebook)
            title = findings.title if findings else notebook
            heading, about = _description(name, self._cells(notebook))
            own = [group.experiment for group in findings.groups.values()] if findings else []
            if own[:1] != [name]:
                title = f"{title} › {heading or name.replace('_', ' ')}"
            described[name] = Experiment(title, about or f"An experiment of the notebook {notebook}.")
        return described

    def _cells(self, notebook: str) -> Iterator[list["_Cell"]]:
        """Yield the notebook as it ran, then as it is now. A run made by hand holds no copy."""
        name = Path(f"{notebook}.ipynb").name
        folders: list[Traversable] = [self.saved.folder, paths.workspace(), paths.bundled("")]
        for file in (folder / "notebooks" / name for folder in folders):
            try:
                yield msgspec.json.decode(file.read_bytes(), type=_Notebook).cells
            except (OSError, KeyError, msgspec.DecodeError):
                continue


class _Cell(msgspec.Struct):
    cell_type: str
    source: str | list[str]


class _Notebook(msgspec.Struct):
    cells: list[_Cell]


def _description(function: str, versions: Iterator[list[_Cell]]) -> tuple[str, str]:
    """Return the heading above a trial function, and a sentence about it.

    That is the comment just above it, or else its docstring, or else the first sentence under the heading.
    """
    definition = re.compile(
        rf"(?P<comment>(?:^# .*\n)*)^def {re.escape(function)}\((?s:.*?):[ \t]*(?:#.*)?\n"
        r'(?:\s+"""(?P<docstring>(?s:.*?))(?:\n\n|"""))?',
        re.MULTILINE,
    )
    without_a_comment = []
    for cells in versions:
        heading = sentence = ""
        for cell in cells:
            source = "".join(cell.source)
            if cell.cell_type == "markdown" and (found := re.match(r"#+ (.*)", source)):
                heading, sentence = found[1], _first_sentence(source[found.end() :])
            elif cell.cell_type == "markdown":
                sentence = sentence or _first_sentence(source)
            elif found := definition.search(source):
                if found["comment"]:
                    return heading, " ".join(line[2:] for line in found["comment"].splitlines())
                without_a_comment.append((heading, _first_sentence(found["docstring"] or sentence)))
    return without_a_comment[0] if without_a_comment else ("", "")


def _first_sentence(markdown: str) -> str:
    return re.split(r"(?<=[.?!]) ", " ".join(re.sub(r"[*`]", "", markdown).split()))[0]


def open_run_at(path: Path, name: str) -> OpenRun:
    """Read once, and again only if a study has added to it."""
    changing = [path, path / run_folder.TRIALS, path / "findings"]
    return _read(path, name, tuple(file.stat().st_mtime_ns for file in changing if file.exists()))


@lru_cache(maxsize=64)
def _read(path: Path, name: str, version: tuple[int, ...]) -> OpenRun:
    return OpenRun(name, read_run(path))
