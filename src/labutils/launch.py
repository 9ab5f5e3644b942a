"""Opens JupyterLab on the explorer, already running."""

import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from labutils import paths, store

RUNS_GIVEN = "LABUTILS_EXPLORE_RUNS"

# Widgets need a live kernel, and JupyterLab has no option that runs a notebook as it opens.
_RUN_ON_OPENING = """<script>
const waiting = setInterval(async () => {
  const panel = window.jupyterapp?.shell.currentWidget;
  if (panel?.context?.path !== "notebooks/explore.ipynb" || !panel.context.isReady) return;
  if (panel.sessionContext.session?.kernel?.connectionStatus !== "connected") return;
  clearInterval(waiting);
  await window.jupyterapp.restored;
  window.jupyterapp.commands.execute("notebook:run-all-cells");
}, 100);
</script></body>"""


def is_recording(path: Path) -> bool:
    return (path.suffix == ".jsonl" and path.is_file()) or any(path.glob("*_body.json"))


def launch(runs: Sequence[Path], port: int, browser: bool) -> NoReturn:
    from jupyterlab.commands import get_app_dir

    for run in runs:
        if not is_recording(run):
            store.read_manifest(store.locate(run))  # say so now, not in the browser
    root = paths.workspace()
    if not (notebook := root / "notebooks" / "explore.ipynb").exists():
        store.write(notebook, paths.bundled("notebooks/explore.ipynb").read_bytes())

    pages = paths.tools() / "jupyterlab-pages"
    pages.mkdir(parents=True, exist_ok=True)
    for page in Path(get_app_dir(), "static").glob("*.html"):
        shutil.copy(page, pages)
    index = pages / "index.html"
    index.write_text(index.read_text("utf-8").replace("</body>", _RUN_ON_OPENING), "utf-8")

    paths.use_this_python()
    os.environ[RUNS_GIVEN] = "\n".join(str(run.absolute()) for run in runs)
    os.chdir(root)
    command = [
        *(sys.executable, "-m", "jupyterlab", f"--port={port}", "--expose-app-in-browser"),
        f"--LabApp.templates_dir={pages}",
        "--LabApp.default_url=/lab/tree/notebooks/explore.ipynb",
        *([] if browser else ["--no-browser"]),
        *(["--allow-root"] if os.geteuid() == 0 else []),
    ]
    os.execv(sys.executable, command)
