"""Where the shipped files, the user's runs and our private tools live."""

import os
import sys
import time
from pathlib import Path

_PACKAGE = Path(__file__).parent


def bundled(relative: str) -> Path:
    """A shipped file: inside the package when installed, at the top of a checkout otherwise."""
    installed = _PACKAGE / "bundled"
    return (installed if installed.is_dir() else _PACKAGE.parents[1]) / relative


def workspace() -> Path:
    """The current folder, or its parent for a kernel that JupyterLab started in `notebooks/`."""
    here = Path.cwd()
    return here.parent if here.name == "notebooks" else here


def runs() -> Path:
    return workspace() / "data" / "runs"


def recordings() -> Path:
    return workspace() / "data" / "recordings"


def stamp() -> str:
    """Now, as part of a file's name."""
    return time.strftime("%Y-%m-%d_%H%M%S")


def tools() -> Path:
    return Path(os.environ.get("LABUTILS_HOME") or workspace() / ".labutils").absolute()


def use_this_python() -> None:
    """Jupyter would prefer a `python3` kernel that the user has installed for another project."""
    os.environ["JUPYTER_PATH"] = str(Path(sys.prefix, "share", "jupyter"))
