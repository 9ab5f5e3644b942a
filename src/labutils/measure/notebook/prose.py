"""Carries a notebook's explanations into the report: the Markdown cells that have the tag `report`.

Each goes in just before the first finding of the code cells under it. So an experiment that did not run leaves no text.
"""

import re
from dataclasses import dataclass
from pathlib import Path

import msgspec

_NAMED_FINDING = re.compile(r"""\.(?:say|figure|table|disagree|judge)\(\s*["']([^"']+)["']""")


@dataclass
class Prose:
    markdown: str
    introduces: set[str]  # the names of the findings under it


def read_prose(notebook: Path | None) -> list[Prose]:
    if notebook is None or not notebook.is_file():
        return []
    found: list[Prose] = []
    for cell in msgspec.json.decode(notebook.read_bytes())["cells"]:
        source = "".join(cell["source"])
        if cell["cell_type"] == "markdown" and "report" in cell["metadata"].get("tags", []):
            without_title = re.sub(r"\A# .*\n*", "", source)  # the section has the title that `open_run` was given
            found.append(Prose(without_title, set()))
        elif cell["cell_type"] == "code" and found:
            found[-1].introduces.update(_NAMED_FINDING.findall(source))
    return found


def prose_before(name: str, prose: list[Prose]) -> dict[int, str]:
    """Return the texts that must stand before this finding, by their place in the notebook.

    One with no named finding under it, such as the notebook's opening, goes with the next text.
    """
    own = next((index for index, each in enumerate(prose) if name in each.introduces), 0)
    return {
        index: each.markdown for index, each in enumerate(prose[: own + 1]) if index in (0, own) or not each.introduces
    }
