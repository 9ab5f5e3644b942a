"""Where the shipped files, the user's runs and our private tools live."""

import os
import sys
import time
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]


def bundled(relative: str) -> Path:
    """Return a shipped file: inside the package when installed, at the top of a checkout otherwise."""
    installed = _PACKAGE / "bundled"
    return (installed if installed.is_dir() else _PACKAGE.parents[1]) / relative


def workspace() -> Path:
    """Return the folder that holds data/ and reports/: the current one, or its parent inside `notebooks/`."""
    here = Path.cwd()
    return here.parent if here.name == "notebooks" else here


def resolve(given: str | Path) -> Path:
    """Return the file or folder that a user's path means.

    The manual's paths, such as data/runs/NAME, start at the workspace, and a notebook's kernel runs one folder
    below it. So a relative path is looked for in both, and one that does not exist yet goes to the workspace.
    """
    path = Path(given).expanduser()
    if path.is_absolute():
        return path
    if path.parts[:1] in [(), ("..",)]:
        places = [path, workspace() / "notebooks" / path]
    elif workspace() == Path.cwd():
        places = [path]
    else:
        places = [workspace() / path, path]
    return next((place for place in places if place.exists()), places[0])


def shown(path: Path) -> str:
    """Return the path as short as it can be typed from the current folder."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def reference_run() -> Path:
    return bundled("data/reference")


def reports() -> Path:
    return workspace() / "reports"


def runs() -> Path:
    return workspace() / "data" / "runs"


def recordings() -> Path:
    return workspace() / "data" / "recordings"


def timestamp() -> str:
    """Return the present time in a form for file names."""
    return time.strftime("%Y-%m-%d_%H%M%S")


def tools() -> Path:
    return Path(os.environ.get("LABUTILS_HOME") or workspace() / ".labutils").absolute()


def use_this_python() -> None:
    """Make Jupyter start our kernel, and not a `python3` kernel that the user has installed for another project."""
    os.environ["JUPYTER_PATH"] = str(Path(sys.prefix, "share", "jupyter"))


RUNS_GIVEN = "LABUTILS_EXPLORE_RUNS"
