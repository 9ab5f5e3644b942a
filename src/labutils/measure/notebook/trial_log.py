"""A run's trials on disk, and how a missing or disturbed one is measured and added to them."""

import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from labutils import prompts
from labutils.common.errors import OtherClient, Swapping
from labutils.measure.trial import Trial
from labutils.runs import disturbance, run_folder
from labutils.runs.conditions import Conditions
from labutils.runs.records import Manifest, Role, Sample, TrialRecord
from labutils.runs.samples import DRIFT_PROBE, as_stored
from labutils.servers import machine
from labutils.servers.connection import Connection
from labutils.servers.other_programs import LoadWatch
from labutils.servers.retries import ATTEMPTS

PROBE_EVERY_S = 20.0  # of measuring


@dataclass
class Task:
    """One trial that a notebook asks for."""

    key: str
    notebook: str
    role: Role
    function: Callable[..., None]
    repeat: int = 0
    parameters: dict[str, Any] = field(default_factory=dict)

    def record(self, key: str, context: int, samples: list[Sample], conditions: Conditions) -> TrialRecord:
        return TrialRecord(
            key=key,
            notebook=self.notebook,
            experiment=self.function.__name__,
            role=self.role,
            context=context,
            repeat=self.repeat,
            parameters=self.parameters,
            started="",
            duration_s=0.0,
            conditions=conditions,
            samples=samples,
        )


class TrialLog:
    def __init__(self, folder: Path) -> None:
        self._folder, self._has_probed = folder, False
        self.attempts, _ = run_folder.read_trials(folder)

    def best(self, key: str, manifest: Manifest) -> TrialRecord | None:
        own = {name: attempt for name, attempt in self.attempts.items() if disturbance.trial_key(name) == key}
        return disturbance.best_attempts(own, manifest).get(key)

    def measure(self, task: Task, connection: Connection, manifest: Manifest, spare_until: float) -> TrialRecord:
        """Measure the trial if it is missing, and again while it is disturbed and time is left before `spare_until`."""
        best = self.best(task.key, manifest)
        attempts = 0
        while best is None or (attempts < ATTEMPTS and _worth_another_attempt(best, connection, manifest, spare_until)):
            self._attempt_without_swapping(task, connection, manifest)
            best, attempts = self.best(task.key, manifest), attempts + 1
        if not disturbance.causes(best, manifest):
            connection.redoing_helps = True
        elif attempts == ATTEMPTS:  # as with a server in a virtual machine, whose own work passes for another program's
            connection.redoing_helps = False
        return best

    def probe_if_due(self, notebook: str, role: Role, connection: Connection, manifest: Manifest, longest: int) -> None:
        """Repeat one small read between groups of trials, to catch a machine that heats up or gets busy.

        One also opens each pass, since much may have happened since the last.
        """

        def drift_probe(trial: Trial, tokens: int) -> None:
            for _ in range(3):
                trial.ask("probe", trial.fresh_prompt(tokens), prompts.QUESTION)

        since_s = 0.0
        for attempt in self.attempts.values():
            if attempt.role == role and not attempt.stopped:
                since_s = 0.0 if attempt.experiment == DRIFT_PROBE else since_s + attempt.duration_s
        if connection.local and not connection.allowance and (since_s >= PROBE_EVERY_S or not self._has_probed):
            self._has_probed = True
            tokens = min(manifest.endpoints[role].calibration.probe_tokens, longest)
            task = Task(f"{DRIFT_PROBE}-{prompts.nonce()}", notebook, role, drift_probe, parameters={"tokens": tokens})
            self.measure(task, connection, manifest, spare_until=float("inf"))

    def _attempt_without_swapping(self, task: Task, connection: Connection, manifest: Manifest) -> None:
        try:
            connection.alone(lambda: self._attempt(task, connection, manifest))
        except Swapping:
            # Loading a model can push idle programs out once. Only if it happens again is the size too large.
            connection.unload()
            connection.alone(lambda: self._attempt(task, connection, manifest))

    def _attempt(self, task: Task, connection: Connection, manifest: Manifest) -> None:
        started, clock = datetime.now(UTC), time.monotonic()
        trial = Trial(connection, manifest.endpoints[task.role].calibration, task.repeat, seed=task.function.__name__)
        trial.stops_on_swapping = connection.can_cause_swapping
        stopped_by = None
        try:
            task.function(trial, **task.parameters)
            conditions = trial.finish()
        except (OtherClient, Swapping) as error:
            stopped_by, conditions = error, trial.conditions()
            conditions.other_client = isinstance(error, OtherClient)
        for sample in trial.samples:
            sample.tags = as_stored(sample.tags, taken=task.parameters)
        record = task.record(task.key, connection.context, trial.samples, conditions)
        record.started, record.duration_s = started.isoformat(timespec="seconds"), round(time.monotonic() - clock, 3)
        record.stopped = stopped_by is not None
        self.add(record)
        if stopped_by:
            raise stopped_by

    def add(self, record: TrialRecord) -> TrialRecord:
        """Save an attempt, under the next key that its trial has free."""
        keys = itertools.chain([record.key], (f"{record.key}.{number}" for number in itertools.count(2)))
        record.key = next(key for key in keys if key not in self.attempts)
        run_folder.append_trial(self._folder, record)
        self.attempts[record.key] = record
        return record


def _worth_another_attempt(
    attempt: TrialRecord, connection: Connection, manifest: Manifest, spare_until: float
) -> bool:
    causes = disturbance.causes(attempt, manifest)
    if (
        not (causes and connection.redoing_helps)
        or connection.allowance
        or time.time() + attempt.duration_s > spare_until
    ):
        return False
    if disturbance.ON_BATTERY in causes and machine.on_battery():
        return False
    return disturbance.BUSY not in causes or connection.wait_for_calm(LoadWatch())
