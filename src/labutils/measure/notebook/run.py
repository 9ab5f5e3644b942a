"""What a notebook holds: `measure` gives trials, from disk or from the server."""

import hashlib
import time
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import pandas as pd

from labutils import tables
from labutils.analysis.cost_model import CostModel
from labutils.common.errors import LabError
from labutils.common.progress import format_duration
from labutils.measure.calibration import expected_seconds
from labutils.measure.notebook.by_hand import ByHand
from labutils.measure.notebook.context import Context, InStudy
from labutils.measure.notebook.findings_writer import FindingsWriter
from labutils.measure.notebook.fingerprint import fingerprint
from labutils.measure.notebook.trial_log import Task, TrialLog
from labutils.runs import disturbance
from labutils.runs.description import may_be_hosted, run_facts
from labutils.runs.records import EndpointRecord, Group, Role, TrialRecord
from labutils.runs.samples import as_stored, counted_requests, samples_table
from labutils.servers import memory
from labutils.servers.connection import Connection
from labutils.servers.server import ServerOptions
from labutils.servers.settings import instructions

T = TypeVar("T")


def open_run(
    name: str,
    title: str,
    run_dir: str | Path | None = None,
    *,
    longest: int = 1024,
    role: Role = "main",
    host: str | None = None,
    model: str | None = None,
    also: Sequence[str] = (),
) -> "Run":
    """Start a notebook. `longest` is its longest prompt in tokens, and `role` picks the study's model.

    Opening changes nothing in a run. With no `run_dir`, today's notebooks share one folder for each server and model.
    """
    context = InStudy.from_environment() or ByHand(name, run_dir, ServerOptions(host, model), also)
    return Run(title, longest, role, context)


class Run(FindingsWriter):
    def __init__(self, title: str, longest: int, role: Role, context: Context) -> None:
        super().__init__(title, longest, role, context)
        self._sized: dict[tuple[Role, int], Connection] = {}  # by role and longest prompt
        self._activity, self._due = "", 0.0

    @cached_property
    def _log(self) -> TrialLog:
        return TrialLog(self.folder)

    @property
    def replays(self) -> bool:
        """Whether the user has named a run that this notebook is part of already."""
        return self._context.replayed_parameters is not None

    @property
    def facts(self) -> dict[str, str]:
        """The run's machine, server and models, in words."""
        return run_facts(self.manifest)

    @property
    def capacity_setting(self) -> str:
        """A sentence that names the setting which decides how many conversations this server keeps."""
        return instructions.capacity_setting(self.manifest, self.model)

    @property
    def is_hosted(self) -> bool:
        """Whether the model is a service's, whose cache is shared with others and may cost money to fill."""
        is_elsewhere = self.manifest.location == "remote" or self.model.cloud
        return is_elsewhere and may_be_hosted(self.manifest.server, self.model)

    @property
    def has_only_slots(self) -> bool:
        """Whether the server is seen to keep one prompt in each slot, whatever its size, and none elsewhere."""
        settings = self.manifest.all_settings
        has_own_contexts = settings.get("--parallel", "").isdecimal() and not {"--kv-unified", "-kvu"} & settings.keys()
        return has_own_contexts and settings.get("--cache-ram") == "0"

    @property
    def expiry_setting(self) -> str:
        """The same for how long it keeps an idle one."""
        return instructions.expiry_setting(self.manifest, self.model)

    def parameter(self, name: str, given: T | None, default: T) -> T:
        """Return `given` or, if that is None, the value that the run was made with, or else `default`."""
        value = given
        if value is None:
            value = (self._context.replayed_parameters or {}).get(name, default)
        self._draft.findings.parameters[name] = as_stored({"value": value})["value"]
        return value

    def lengthen(self, tokens: int) -> int:
        """Raise `longest` before measuring, as far as the model's context allows. Return the new value."""
        if self.model.context:
            tokens = min(tokens, memory.largest_prompt(self.model.context))
        self.longest = max(self.longest, tokens)
        return self.longest

    def endpoints(self) -> dict[Role, EndpointRecord]:
        """Return the run's own model, Ollama's other API, and whatever was listed with --also. `measure` takes any."""
        self._context.add_other_endpoints(self.manifest, self.longest)
        return {role: endpoint for role, endpoint in self.manifest.endpoints.items() if role != "depth"}

    def cost_model(self) -> CostModel:
        """Return a model of the caller's wait: fitted to the run's trials or, with too few, the calibration's."""
        manifest = self.manifest
        best = disturbance.best_attempts(self._log.attempts, manifest).values()
        samples = counted_requests(samples_table([trial for trial in best if trial.role == self._role], manifest))
        try:
            return tables.waiting_model(samples, self.model.name)
        except LabError:
            assert self.calibration.cost is not None
            return self.calibration.cost

    def measure(
        self, function: Callable[..., None], repeats: int, endpoint: Role | None = None, **parameters: Any
    ) -> pd.DataFrame:
        """Return the samples of `repeats` trials of `function(trial, **parameters)`, measuring only missing ones."""
        return self._samples(self.name, function, repeats, endpoint or self._role, parameters)

    def measure_shared(self, function: Callable[..., None], repeats: int, **parameters: Any) -> pd.DataFrame:
        """Measure as `measure` does, but share the samples with notebooks that define the very same trial."""
        return self._samples("", function, repeats, self._role, parameters)

    def _samples(
        self, owner: str, function: Callable[..., None], repeats: int, role: Role, parameters: dict[str, Any]
    ) -> pd.DataFrame:
        parameters, digests = as_stored(parameters), fingerprint(function)
        context = memory.context_for(self.longest, self.manifest.endpoints[role].model)
        call = [owner, function.__name__, digests.source, role, context, parameters]
        group_id = hashlib.sha256(msgspec.json.encode(call, order="sorted")).hexdigest()[:16]
        group = Group(
            experiment=function.__name__, source=digests.source, code=digests.code, constants=digests.constants
        )
        tasks = [
            Task(f"{group_id}-{repeat}", self.name, role, function, repeat, parameters) for repeat in range(repeats)
        ]
        return counted_requests(samples_table(self._trials(group_id, group, tasks), self.manifest))

    def _trials(self, group_id: str, group: Group, tasks: list[Task]) -> list[TrialRecord]:
        """Return the trials that count, and note them in `group` as the evidence for the findings that follow."""
        groups = self._draft.findings.groups
        for other_id, other in list(groups.items()):
            if other.experiment == group.experiment and other.code != group.code:  # the cell was edited and run again
                del groups[other_id]
        groups[group_id] = group

        on_disk = set(self._log.attempts)
        trials = []
        self._draft.measuring = True
        for task in tasks:
            trials.append(self._trial(task, len(tasks)))
            group.keys.append(trials[-1].key)
            if trials[-1].key not in on_disk:
                self._save()
        self._draft.measuring = False
        measured = sum(trial.key not in on_disk for trial in trials)
        self._tell(f"{group.experiment}: {measured} trials measured, {len(trials) - measured} read from disk.")

        if self.manifest.format > 1:  # the findings of format 1 were made with every trial, and a replay must agree
            trials = disturbance.without_disturbed(trials, self.manifest)
        group.keys = [trial.key for trial in trials]
        self._save()
        if len(trials) < len(tasks):
            self._tell(f"Only {len(trials)} of them count, because others were disturbed.")
        for warning in disturbance.warnings(trials, self.manifest):
            self._tell(warning)
        self._evidence += trials
        return trials

    def _tell(self, line: str) -> None:
        print(line)

    def _trial(self, task: Task, repeats: int) -> TrialRecord:
        saved = self._log.best(task.key, self.manifest)
        if saved and not (task.role in self._context.connections and disturbance.causes(saved, self.manifest)):
            return saved
        connection = self._connection(task.role)

        def status() -> str:
            left_s = self._due - time.time()
            left = f", about {format_duration(left_s)} left" if left_s > 0 else ""
            return f"Trial {task.repeat + 1} of {repeats}: {self._activity}{left}"

        with self._context.measuring(connection, status):
            self._probe_if_due(task.role)
            trial = self._log.measure(task, connection, self.manifest, self._context.spare_until)
            self._probe_if_due(task.role)
        return trial

    def _probe_if_due(self, role: Role) -> None:
        if role == self._role:
            self._log.probe_if_due(self.name, role, self._connection(role), self.manifest, self.longest)

    def _connection(self, role: Role) -> Connection:
        key = role, self.longest
        if key not in self._sized:
            connection = self._context.connection(role, self.longest)
            if connection is None:
                raise LabError(f"{role} still has trials to measure. List it again with --also.")
            self._sized[key] = connection.sized_for(self.longest)
            self._sized[key].announce = self._announce
        return self._sized[key]

    def _announce(self, case: str, cached: int, total: int) -> None:
        self._activity = f"{case}, reading {total - cached:,} of {total:,} tokens"
        self._due = time.time() + expected_seconds(self.calibration, cached, total)
        self._context.announce(self._activity, self._due)
