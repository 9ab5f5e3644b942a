"""`labutils explore`: opens JupyterLab on the explorer, already running."""

import argparse
import os
import shutil
import sys
from pathlib import Path
from typing import NoReturn

from jupyterlab.commands import get_app_dir

from labutils.common import paths
from labutils.common.files import write_whole
from labutils.common.paths import RUNS_GIVEN
from labutils.runs import run_folder
from labutils.traffic.record.recordings import is_recording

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


def run(options: argparse.Namespace) -> NoReturn:
    for path in options.runs:
        if not is_recording(path):
            run_folder.read_manifest(run_folder.locate(path))  # say so now, not in the browser
    root = paths.workspace()
    notebook = root / "notebooks" / "explore.ipynb"
    if not notebook.exists():
        write_whole(notebook, paths.bundled("notebooks/explore.ipynb").read_bytes())

    pages = paths.tools() / "jupyterlab-pages"
    pages.mkdir(parents=True, exist_ok=True)
    for page in Path(get_app_dir(), "static").glob("*.html"):
        shutil.copy(page, pages)
    index = pages / "index.html"
    index.write_text(index.read_text("utf-8").replace("</body>", _RUN_ON_OPENING), "utf-8")

    paths.use_this_python()
    os.environ[RUNS_GIVEN] = "\n".join(str(path.absolute()) for path in options.runs)
    os.chdir(root)
    command = [
        *(sys.executable, "-m", "jupyterlab", f"--port={options.port}", "--expose-app-in-browser"),
        f"--LabApp.templates_dir={pages}",
        "--LabApp.default_url=/lab/tree/notebooks/explore.ipynb",
    ]
    if options.no_browser:
        command.append("--no-browser")
    if os.geteuid() == 0:
        command.append("--allow-root")
    os.execv(sys.executable, command)
