"""Calls the product as a user does."""

import json
import os
import signal
import subprocess
import sys
import time

import psutil
from pypdf import PdfReader

from support.servers import TOOLS

SMALL = ["--model", "builtin", "--tokens", "3000", "--depth", "9000", "--repeats", "2"]
# As if nothing ran on Ollama's usual port, and the user had no Ollama: neither is touched.
PRIVATE = (
    "-c",
    "import sys; from labutils.commands import cli; from labutils.common.processes import free_port; "
    "from labutils.servers import private_server, server; private_server.users_ollama = lambda: None; "
    "server.DEFAULT_HOST = f'127.0.0.1:{free_port()}'; sys.exit(cli.main())",
)


def start(*arguments, cwd, env=None, python=("-m", "labutils"), **more):
    clean = {name: value for name, value in os.environ.items() if name not in ("OLLAMA_HOST", "MAKELEVEL")}
    return subprocess.Popen(
        [sys.executable, *python, *map(str, arguments)],
        cwd=cwd,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell's background jobs ignore it
        env=clean | {"LABUTILS_HOME": str(TOOLS)} | (env or {}),
        **{"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **more},
    )


def labutils(*arguments, expect=0, **options):
    with start(*arguments, **options) as process:
        out, err = process.communicate()
    assert "Traceback" not in out + err, out + err
    assert expect in (None, process.returncode), out + err
    return subprocess.CompletedProcess(arguments, process.returncode, out, err)


def claims_of(folder):
    return {claim["id"]: claim for claim in json.loads((folder / "claims.json").read_text())}


def pages_of(pdf):
    return [" ".join(page.extract_text().split()) for page in PdfReader(pdf).pages]


def all_gone(processes):
    return not any(process.is_running() and process.status() != psutil.STATUS_ZOMBIE for process in processes)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)


def write_notebook(workspace, name, code):
    import nbformat

    parameters = nbformat.v4.new_code_cell("run_dir = None", metadata={"tags": ["parameters"]})
    (workspace / "notebooks").mkdir(exist_ok=True)
    notebook = nbformat.v4.new_notebook(cells=[parameters, nbformat.v4.new_code_cell(code)])
    nbformat.write(notebook, workspace / "notebooks" / f"{name}.ipynb")
