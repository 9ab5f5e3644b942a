"""Finds the study's notebooks and runs one through papermill."""

import ast
import logging
import signal
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import nbformat
import papermill
import psutil
from nbclient.exceptions import DeadKernelError
from traitlets.config import Config

from labutils import paths, store
from labutils.errors import DiskFull, LabError, ServerGone, Truncated
from labutils.privacy import scrub_paths

_LOCAL = ("run_dir = ", "recordings = ", "traces = ", "logs = ", "download = ")  # these mean nothing to another user


def discover() -> dict[str, Path]:
    """Ours and those in ./notebooks, by name. The user's other notebooks are never run."""
    found: dict[str, Path] = {}
    for folder in (paths.bundled("notebooks"), paths.workspace() / "notebooks"):
        found |= {file.stem: file for file in folder.glob("[0-9][0-9]_*.ipynb") if b"open_run(" in file.read_bytes()}
    return dict(sorted(found.items()))


def pick(names: Iterable[str], among: Iterable[str]) -> list[str]:
    """`01_speedup` answers to that, to `speedup` and to `01`."""
    among = list(among)
    picked = set()
    for name in filter(None, (name.strip() for name in names)):
        wanted = name.lower().replace("-", "_").removesuffix(".ipynb")
        matches = {stem for stem in among if wanted.zfill(2) in (stem.lower(), stem[:2], stem[3:].lower())}
        if not matches:
            raise LabError(f"There is no notebook {name!r}. Pick from: {', '.join(stem[3:] for stem in among)}.")
        picked |= matches
    return sorted(picked)


def execute(notebook: Path, folder: Path, parameters: dict[str, Any], scrub: Callable[[str], str]) -> None:
    """Run it and keep the executed copy in the run folder. A failure comes back as a LabError."""
    paths.use_this_python()
    for name in ("papermill", "traitlets", "asyncio"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    with tempfile.TemporaryDirectory() as scratch, _interruptible() as check_for_interrupt:
        executed = Path(scratch, notebook.name)
        try:
            papermill.execute_notebook(
                notebook,
                executed,
                {"run_dir": str(folder.absolute()), **parameters},
                kernel_name="python3",
                language="python",
                cwd=notebook.parent,
                progress_bar=False,
                request_save_on_cell_execute=False,
                autosave_cell_every=0,
                shutdown_kernel="immediate",
                on_cell_start=check_for_interrupt,
                # Sockets in a private folder, so that other users of the machine cannot listen in.
                config=Config({"KernelManager": {"transport": "ipc", "ip": f"{scratch}/k"}}),
            )
        except papermill.PapermillExecutionError as error:
            raise _as_lab_error(error.ename, error.evalue) from None
        except DeadKernelError:
            raise LabError("The notebook's Python died, perhaps for lack of memory. Run the command again.") from None
        except (nbformat.reader.NotJSONError, nbformat.ValidationError):
            raise LabError(f"{notebook.name} is not a valid notebook. Open and save it in JupyterLab.") from None
        finally:
            if executed.exists() and executed.stat().st_size:
                store.write(folder / "notebooks" / notebook.name, _shareable(executed, scrub))


@contextmanager
def _interruptible() -> Iterator[Callable[..., None]]:
    """Ctrl-C ends the kernel, and is raised once papermill has wound down.

    Raised inside papermill's event loop, it would strand tasks there, or be swallowed.
    """
    interrupted: list[int] = []

    def end_kernel_if_interrupted(**_: Any) -> None:
        for child in psutil.Process().children() if interrupted else []:
            with suppress(psutil.Error):
                if "ipykernel_launcher" in child.cmdline():
                    child.kill()

    def on_signal(number: int, _: Any) -> None:
        interrupted.append(number)
        end_kernel_if_interrupted()

    endings = [number for number in signal.Signals if signal.getsignal(number) is signal.default_int_handler]
    for number in endings:
        signal.signal(number, on_signal)
    try:
        yield end_kernel_if_interrupted  # the signal may come before there is a kernel
    finally:
        for number in endings:
            signal.signal(number, signal.default_int_handler)
        if interrupted:
            raise KeyboardInterrupt from None


def _as_lab_error(name: str, message: str) -> LabError:
    if name == "OSError" and ("No space left" in message or "quota" in message):
        return DiskFull()
    known = {error.__name__: error for error in (ServerGone, Truncated)}
    ours = name in (*known, "LabError", "Spoiled", "Busy", "Overflow")
    return known.get(name, LabError)(message if ours else f"{name}: {message} (see the run's notebooks folder)")


def _shareable(executed: Path, scrub: Callable[[str], str]) -> bytes:
    """Without paths or addresses. From its place in the run folder, `..` is the run, so it replays there."""
    notebook = nbformat.read(executed, as_version=4)
    notebook.metadata.pop("papermill", None)
    for cell in notebook.cells:
        if "injected-parameters" in cell.metadata.get("tags", []):
            given = [line for line in ast.parse(cell.source).body if not ast.unparse(line).startswith(_LOCAL)]
            cell.source = "\n".join([*map(ast.unparse, given), 'run_dir = ".."'])
        for output in cell.get("outputs", []):
            if output.output_type == "error":
                output.evalue, output.traceback = scrub(output.evalue), list(map(scrub, output.traceback))
            elif output.get("name") == "stderr":
                output.text = scrub(output.text)
    return scrub_paths(nbformat.writes(notebook)).encode()
