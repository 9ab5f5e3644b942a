"""A notebook that a user runs, in JupyterLab or with papermill. It does for itself what a study would do for it.

No server is looked for until a trial is missing, so a finished run replays without one.
"""

import atexit
import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from labutils import __version__
from labutils.common import paths
from labutils.common.errors import LabError
from labutils.common.progress import status_line
from labutils.measure.manifest import connect_for_run, manifest_for, note_meter, release_series
from labutils.measure.notebook.context import Context
from labutils.measure.notebook.draft import Draft
from labutils.measure.notebook.file_name import name_and_file
from labutils.measure.other_endpoints import other_endpoints
from labutils.runs import findings_files, run_folder
from labutils.runs.description import model_notices
from labutils.runs.records import Manifest, Role
from labutils.servers import machine, memory
from labutils.servers.connection import Connection
from labutils.servers.models import DEFAULT_MODELS
from labutils.servers.server import Server, ServerOptions, open_server

_kernel_lifetime = ExitStack()
atexit.register(_kernel_lifetime.close)


class ByHand(Context):
    def __init__(
        self,
        name: str,
        run_dir: str | Path | None,
        options: ServerOptions,
        also: Sequence[str],
        start_server: Callable[[], AbstractContextManager[Server]] | None = None,
    ) -> None:
        _kernel_lifetime.close()  # running the cell again must not leave a second server
        self.notebook, file = name_and_file(name)
        self.file, self.connections, self.spare_until = str(file), {}, math.inf
        self._options, self._also = options, also
        self._start_server = start_server or (lambda: open_server(options, saves_memory=True, shared=True))
        self._named_folder = paths.resolve(run_dir).absolute() if run_dir else None
        self._holds_lock = False
        self._has_replaced = False  # the earlier findings are gone, so each new one is saved at once
        if self._named_folder:
            run_folder.refuse_if_occupied(self._named_folder)

    @cached_property
    def _server(self) -> Server:
        return _kernel_lifetime.enter_context(self._start_server())

    def release_server(self) -> None:
        _kernel_lifetime.close()

    @cached_property
    def folder(self) -> Path:
        """With none named, today's notebooks share one folder for each server and model."""
        if self._named_folder:
            return self._named_folder
        client = self._server.client
        installed = [client.model_info(default.name) for default in DEFAULT_MODELS.values()]
        choice = repr((self._options.host, self._options.model, client.server, installed))
        return paths.runs() / f"{date.today()}-by-hand-{hashlib.sha256(choice.encode()).hexdigest()[:6]}"

    @cached_property
    def replayed_parameters(self) -> dict[str, Any] | None:
        if not (self._named_folder and run_folder.is_run(self.folder)):
            return None
        planned = run_folder.read_manifest(self.folder).plan.get(self.notebook)
        if planned is None and self.earlier is None:
            return None
        return (planned.parameters if planned else {}) | (self.earlier.parameters if self.earlier else {})

    @cached_property
    def _why_read_only(self) -> str | None:
        if run_folder.is_reference(self.folder):
            return "This is the reference run, which is never changed."
        if run_folder.is_run(self.folder):
            version = run_folder.read_manifest(self.folder).labutils
            if release_series(version) != release_series(__version__):
                return f"This run was made by labutils {version}, so version {__version__} does not change it."
        return None

    def open(self, role: Role, longest: int) -> Manifest:
        has_model = run_folder.is_run(self.folder) and role in run_folder.read_manifest(self.folder).endpoints
        # A server or model that the user names is compared with the run's, before any of its trials is used.
        if not (has_model and self._named_folder) or self._options.host or self._options.model:
            self._connect(role, longest)
        manifest = run_folder.read_manifest(self.folder)
        print(f"Run folder: {paths.shown(self.folder)}", *model_notices(manifest), sep="\n")
        if self._why_read_only:
            print(f"{self._why_read_only} Findings are shown here, and not saved.")
        elif self.earlier and self.earlier.reportable:
            print("Its earlier findings stand until this notebook has made them all again, or calls run.finish().")
        return manifest

    def connection(self, role: Role, longest: int) -> Connection | None:
        if role in DEFAULT_MODELS and role not in self.connections:
            self._connect(role, longest)
        return self.connections.get(role)

    def add_other_endpoints(self, manifest: Manifest, longest: int) -> None:
        if self.connections or self._also:
            main = self.connection("main", longest)
            assert main is not None
            self._adopt(manifest, other_endpoints(main, self._also, _kernel_lifetime), longest)

    def save(self, draft: Draft) -> None:
        if self._why_read_only:
            return
        earlier = self.earlier
        if earlier and earlier.reportable and not (self._has_replaced or draft.can_replace(earlier)):
            return
        findings = msgspec.structs.replace(draft.keeping_samples_of(earlier), state="by_hand")
        if findings_files.is_unchanged(self.folder, findings, draft.files):
            return
        with self._folder_locked():
            findings_files.write(self.folder, findings, draft.files)
        draft.files.clear()
        self._has_replaced = True

    @contextmanager
    def measuring(self, connection: Connection, status: Callable[[], str]) -> Iterator[None]:
        machine_lock = machine.only_measurement(wait=True) if connection.local else nullcontext()
        with self._folder_locked(), machine_lock, status_line(status, in_place=True):
            yield

    @contextmanager
    def _folder_locked(self) -> Iterator[None]:
        if self._holds_lock:
            yield
            return
        with run_folder.locked(self.folder):
            self._holds_lock = True
            try:
                yield
            finally:
                self._holds_lock = False

    def _connect(self, role: Role, longest: int) -> None:
        if self._why_read_only:
            raise LabError(
                f"{self._why_read_only} This notebook asks for a trial or a server that is not in it. To replay it, "
                "set only run_dir, with the notebooks of the version that made it. To measure, set run_dir = None."
            )
        manifest = manifest_for(self.folder, self._server)
        connection = connect_for_run(self.folder, manifest, self._server, role, self._options.model)
        if warning := memory.check_named_size(connection.model, connection.room, longest, deep=role == "depth"):
            print(warning)
        if role == "main":
            note_meter(manifest, connection)
        self._adopt(manifest, {role: connection}, longest)

    def _adopt(self, manifest: Manifest, connections: dict[Role, Connection], longest: int) -> None:
        if any(connection.paid for connection in connections.values()):
            raise LabError("This endpoint may charge for tokens. Use `labutils study`, which asks first.")
        self.connections |= connections
        self._calibrate_new(manifest, longest)
