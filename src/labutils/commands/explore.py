"""`labutils explore`: opens JupyterLab on the explorer, already running."""

import argparse
import os
import shutil
from pathlib import Path

from jupyterlab.commands import get_app_dir
from jupyterlab.labapp import LabApp

from labutils.common import paths
from labutils.common.files import write_whole
from labutils.common.paths import RUNS_GIVEN
from labutils.runs import run_folder
from labutils.traffic.record.recordings import is_recording

COPY = "notebooks/explore.local.ipynb"  # JupyterLab saves a notebook as it runs, and git ignores this one

# Widgets need a live kernel, and JupyterLab has no option that runs a cell as the notebook opens.
_RUN_ON_OPENING = """<script>
// This plug-in would cover the findings with a question about Jupyter's news.
const settings = document.getElementById("jupyter-config-data"), config = JSON.parse(settings.textContent);
(config.disabledExtensions ??= []).push("@jupyterlab/apputils-extension:announcements");
config.buildCheck = false; // nothing needs building, and the check takes a second
settings.textContent = JSON.stringify(config);

const waiting = setInterval(async () => {
  const app = window.jupyterapp, panel = app?.shell.currentWidget;
  if (panel?.context?.path !== "COPY" || !panel.context.isReady) return;
  if (panel.sessionContext.session?.kernel?.connectionStatus !== "connected") return;
  clearInterval(waiting);
  await app.restored;
  app.shell.collapseLeft();
  const cells = panel.content.widgets.map((cell) => cell.model);
  const index = cells.findIndex((cell) => cell.type === "code" && cell.sharedModel.source.includes("Explorer("));
  if (index < 0) return;
  panel.content.activeCellIndex = index;
  app.commands.execute("notebook:run-cell");
}, 50);
</script></body>""".replace("COPY", COPY)


def run(options: argparse.Namespace) -> int:
    for path in options.runs:
        if not is_recording(path):
            run_folder.read_manifest(run_folder.locate(path))  # say so now, not in the browser
    root = paths.workspace()
    if not (root / COPY).exists():
        write_whole(root / COPY, paths.bundled("notebooks/explore.ipynb").read_bytes())

    pages = paths.tools() / "jupyterlab-pages"
    pages.mkdir(parents=True, exist_ok=True)
    for page in Path(get_app_dir(), "static").glob("*.html"):
        shutil.copy(page, pages)
    index = pages / "index.html"
    index.write_text(index.read_text("utf-8").replace("</body>", _RUN_ON_OPENING), "utf-8")

    paths.use_this_python()
    os.environ[RUNS_GIVEN] = "\n".join(str(path.absolute()) for path in options.runs)
    os.chdir(root)
    arguments = [
        f"--port={options.port}",
        "--expose-app-in-browser",
        f"--LabApp.templates_dir={pages}",
        f"--LabApp.default_url=/doc/tree/{COPY}",
    ]
    if options.no_browser:
        arguments.append("--no-browser")
    if os.geteuid() == 0:
        arguments.append("--allow-root")
    LabApp.launch_instance(arguments)  # in this process, as importing it a second time would take over a second
    return 0
