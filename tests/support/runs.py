"""Saved runs to work on, and running a notebook on one as a user would."""

import json
import shutil

import nbformat
import papermill

from labutils import __version__
from labutils.common import paths
from support.servers import ROOT

REFERENCE = ROOT / "data" / "reference"


def own_copy_of_the_reference(folder):
    """A whole run that needs no server, and that this version may change."""
    shutil.copytree(REFERENCE, folder)
    manifest = json.loads((folder / "run.json").read_text())
    (folder / "run.json").write_text(json.dumps(manifest | {"labutils": __version__}))
    return folder


def unpacked(archive, folder):
    shutil.unpack_archive(archive, folder.parent / "unpacking")
    next((folder.parent / "unpacking").rglob("run.json")).parent.rename(folder)
    return folder


def contents(folder):
    return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def shipped(name):
    return nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", 4)


def run_notebook(notebook, workspace, **parameters):
    """From `notebooks/`, where JupyterLab starts a kernel. Returns all that it printed and showed."""
    (workspace / "notebooks").mkdir(exist_ok=True)
    paths.use_this_python()
    done = papermill.execute_notebook(notebook, None, parameters, cwd=workspace / "notebooks", progress_bar=False)
    outputs = [output for cell in done.cells for output in cell.get("outputs", [])]
    return "\n".join(output.get("text") or output.get("data", {}).get("text/html", "") for output in outputs)
