"""Runs notebooks through papermill, and keeps a copy of each that is fit to share."""

import ast
import logging
import queue
import signal
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec
from jupyter_client import AsyncKernelManager
from jupyter_core.utils import run_sync

from labutils.common import errors, paths
from labutils.common.errors import DiskFull, LabError
from labutils.common.files import write_whole
from labutils.common.privacy import scrub_paths
from labutils.measure.notebook.context import PASS_VARIABLE, InStudy
from labutils.study import plan

_DIED = "The notebook's Python died, perhaps for lack of memory. Run the command again."
# These mean nothing to another user, or say too much.
_LOCAL = tuple(
    f"{name} = "
    for name in ("run_dir", "recordings", "traces", "logs", "download", "prompt", "workload", "model", "minutes")
)


class _Manager(AsyncKernelManager):
    """Closes the connections that papermill leaves open to a kernel that it did not start."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._clients: list[Any] = []

    def client(self, **options: Any) -> Any:
        self._clients.append(super().client(**options))
        return self._clients[-1]

    def close_clients(self) -> None:
        while self._clients:
            self._clients.pop().stop_channels()


class Kernel:
    """The Python that runs a study's notebooks. Ours share one, emptied in between, as imports take seconds."""

    def __enter__(self) -> "Kernel":
        paths.use_this_python()
        for name in ("papermill", "traitlets", "asyncio"):
            logging.getLogger(name).setLevel(logging.CRITICAL)
        self._stack = ExitStack()
        self._start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def _start(self) -> None:
        self._stack.close()
        self._scratch = Path(self._stack.enter_context(tempfile.TemporaryDirectory()))
        # Sockets in a private folder, so that other users of the machine cannot listen in.
        self._manager = _Manager(
            kernel_name="python3", transport="ipc", ip=f"{self._scratch}/k", connection_file=f"{self._scratch}/k.json"
        )
        run_sync(self._manager.start_kernel)(extra_arguments=["--HistoryManager.hist_file=:memory:"])
        self._stack.callback(run_sync(self._manager.shutdown_kernel), now=True)
        self._control = self._manager.blocking_client()
        self._control.start_channels(iopub=False, stdin=False, hb=False, control=False)
        self._stack.callback(self._control.stop_channels)
        self._control.execute("import labutils.measure.notebook.run", silent=True)
        self._reusable = True

    def _prepare(self, folder: Path, study_pass: InStudy) -> None:
        if not self._reusable:
            self._start()
        self._reusable = False
        given = msgspec.json.encode(study_pass).decode()
        code = f"import os; os.chdir({str(folder)!r}); os.environ[{PASS_VARIABLE!r}] = {given!r}; get_ipython().reset()"
        request = self._control.execute(code, silent=True)
        while run_sync(self._manager.is_alive)():
            with suppress(queue.Empty):
                if self._control.get_shell_msg(timeout=0.2)["parent_header"]["msg_id"] == request:
                    return
        raise LabError(_DIED)

    def _kill(self) -> None:
        if process := getattr(self._manager.provisioner, "process", None):
            process.kill()

    def execute(
        self, notebook: Path, parameters: dict[str, Any], study_pass: InStudy, scrub: Callable[[str], str]
    ) -> None:
        """Run it and keep the executed copy in the run. A failure comes back as a LabError."""
        import nbformat  # these take most of a second, which they can share with the kernel's start
        import papermill
        from nbclient.exceptions import DeadKernelError

        with tempfile.TemporaryDirectory() as scratch, _interruptible(self._kill) as check_for_interrupt:
            executed = Path(scratch, notebook.name)
            try:
                self._prepare(notebook.parent.absolute(), study_pass)
                papermill.execute_notebook(
                    notebook,
                    executed,
                    parameters,
                    kernel_name="python3",
                    language="python",
                    km=self._manager,
                    progress_bar=False,
                    request_save_on_cell_execute=False,
                    autosave_cell_every=0,
                    on_cell_start=check_for_interrupt,
                )
                self._reusable = plan.is_shipped(notebook.stem)
            except papermill.PapermillExecutionError as error:
                raise _as_lab_error(error.ename, error.evalue) from None
            except DeadKernelError:
                raise LabError(_DIED) from None
            except (nbformat.reader.NotJSONError, nbformat.ValidationError):
                raise LabError(f"{notebook.name} is not a valid notebook. Open and save it in JupyterLab.") from None
            finally:
                self._manager.close_clients()
                if executed.exists() and executed.stat().st_size:
                    write_whole(study_pass.out / "notebooks" / notebook.name, _shareable(executed, scrub))


@contextmanager
def _interruptible(kill_kernel: Callable[[], None]) -> Iterator[Callable[..., None]]:
    """Let Ctrl-C end the kernel, and raise it only once papermill has wound down.

    Raised inside papermill's event loop, it would strand tasks there, or be swallowed.
    """
    interrupted: list[int] = []

    def end_kernel_if_interrupted(**_: Any) -> None:
        if interrupted:
            kill_kernel()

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
    ours = getattr(errors, name, None)
    if isinstance(ours, type) and issubclass(ours, LabError):
        return LabError(message) if ours is errors.Busy else ours(message)
    return LabError(f"{name}: {message} (see the run's notebooks folder)")


def _shareable(executed: Path, scrub: Callable[[str], str]) -> bytes:
    """Return the executed notebook without paths or addresses.

    Its `run_dir` becomes `..`, which is the run from its place in the run folder, so that it replays there.
    """
    import nbformat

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
    return scrub_paths(nbformat.writes(notebook, split_lines=False)).encode()
