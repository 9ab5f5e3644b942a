"""A notebook runs either in a study or by hand. Its context hides the difference from the `run`."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from labutils.common.errors import LabError
from labutils.common.files import write_json
from labutils.measure.manifest import add_endpoint
from labutils.measure.notebook.draft import Draft
from labutils.runs import findings_files, run_folder
from labutils.runs.records import Findings, Manifest, Role
from labutils.servers.connection import Connection

PASS_VARIABLE = "LABUTILS_PASS"


class Context(ABC):
    notebook: str  # the name that its findings are filed under
    file: str  # the notebook itself, as far as that can be known
    connections: dict[Role, Connection]  # those made so far
    spare_until: float  # the time, since 1970, until which a disturbed trial may be measured again

    @property
    @abstractmethod
    def folder(self) -> Path:
        """The run folder."""

    @abstractmethod
    def open(self, role: Role, longest: int) -> Manifest:
        """Return the run's manifest, once it has a calibrated model for this role."""

    @abstractmethod
    def connection(self, role: Role, longest: int) -> Connection | None:
        """Return the connection for measuring a missing trial, or None for an endpoint that is not listed now."""

    @abstractmethod
    def add_other_endpoints(self, manifest: Manifest, longest: int) -> None:
        """Add Ollama's second API and the listed servers to the run."""

    @abstractmethod
    def save(self, draft: Draft) -> None:
        """Put the findings into the run, as soon as that costs no earlier ones."""

    @abstractmethod
    def measuring(self, connection: Connection, status: Callable[[], str]) -> AbstractContextManager[object]:
        """Hold the run folder and the machine for one trial, and show `status()` meanwhile."""

    def release_server(self) -> None:  # noqa: B027
        """Stop any server that was started for this notebook."""

    def announce(self, activity: str, due: float) -> None:  # noqa: B027
        """Tell whoever watches from outside the notebook what is being sent, and when it should be done."""

    @property
    def replayed_parameters(self) -> dict[str, Any] | None:
        """The parameters that the run was made with, if the user has opened it to replay or continue it."""
        return None

    @cached_property
    def earlier(self) -> Findings | None:
        """What the notebook had left in the run when it started."""
        return findings_files.read_one(self.folder, self.notebook)

    def _calibrate_new(self, manifest: Manifest, longest: int) -> None:
        for role, connection in self.connections.items():
            if role not in manifest.endpoints:
                with self.measuring(connection, lambda: "Calibrating"):
                    add_endpoint(manifest, role, connection, longest)
                    write_json(self.folder / run_folder.MANIFEST, manifest)


@dataclass(kw_only=True)
class InStudy(Context):
    """What a study tells the notebook of one pass. It goes through the environment, as papermill saves parameters."""

    notebook: str
    file: str
    connections: dict[Role, Connection]
    spare_until: float
    run_dir: str
    activity_file: str  # where the study reads what the notebook is doing
    drafts: bool  # the notebook has findings, which the study replaces only once this pass has finished

    @classmethod
    def from_environment(cls) -> "InStudy | None":
        given = os.environ.get(PASS_VARIABLE)
        return msgspec.json.decode(given, type=cls) if given else None

    @property
    def folder(self) -> Path:
        return Path(self.run_dir)

    @property
    def out(self) -> Path:
        """Where this pass writes."""
        return self.folder / findings_files.DRAFT if self.drafts else self.folder

    def open(self, role: Role, longest: int) -> Manifest:
        manifest = run_folder.read_manifest(self.folder)
        if role not in manifest.endpoints:
            raise LabError(f"This run has no {role} model. Add a notebook that uses it to --only.")
        return manifest

    def connection(self, role: Role, longest: int) -> Connection | None:
        return self.connections.get(role)

    def add_other_endpoints(self, manifest: Manifest, longest: int) -> None:
        self._calibrate_new(manifest, longest)

    def save(self, draft: Draft) -> None:
        findings_files.write(self.out, draft.keeping_samples_of(self.earlier), draft.files)
        draft.files.clear()

    def measuring(self, connection: Connection, status: Callable[[], str]) -> AbstractContextManager[object]:
        return nullcontext()  # the study holds the locks, and shows the progress

    def announce(self, activity: str, due: float) -> None:
        Path(self.activity_file).write_text(f"{due} {activity}")
