"""A run's trials on disk, and how a missing or disturbed one is measured and added to them."""

import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from labutils import disturbance, machine, prompts, store, tidy
from labutils.attempts import ATTEMPTS, alone
from labutils.errors import OtherClient, Swapping
from labutils.rig import Rig
from labutils.schema import Manifest, Role, Sample, TrialRecord
from labutils.trial import Trial
from labutils.watch import Conditions, Watch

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
        self.attempts, _ = store.read_trials(folder)

    def best(self, key: str, manifest: Manifest) -> TrialRecord | None:
        own = {name: attempt for name, attempt in self.attempts.items() if disturbance.trial_key(name) == key}
        return disturbance.best_attempts(own, manifest).get(key)

    def measure(self, task: Task, rig: Rig, manifest: Manifest, spare_until: float) -> TrialRecord:
        """Measure the trial if it is missing, and again while it is disturbed and time is left before `spare_until`."""
        best = self.best(task.key, manifest)
        attempts = 0
        while best is None or (attempts < ATTEMPTS and _worth_another_attempt(best, rig, manifest, spare_until)):
            self._attempt_without_swapping(task, rig, manifest)
            best, attempts = self.best(task.key, manifest), attempts + 1
        if not disturbance.causes(best, manifest):
            rig.redoing_helps = True
        elif attempts == ATTEMPTS:  # as with a server in a virtual machine, whose own work passes for another program's
            rig.redoing_helps = False
        return best

    def probe_if_due(self, notebook: str, role: Role, rig: Rig, manifest: Manifest, longest: int) -> None:
        """The same small read between groups of trials, to catch a machine that heats up or gets busy.

        One also opens each pass, since much may have happened since the last.
        """

        def drift_probe(trial: Trial, tokens: int) -> None:
            for _ in range(3):
                trial.ask("probe", trial.fresh_prompt(tokens), prompts.QUESTION)

        since_s = 0.0
        for attempt in self.attempts.values():
            if attempt.role == role and not attempt.stopped:
                since_s = 0.0 if attempt.experiment == tidy.PROBE else since_s + attempt.duration_s
        if rig.local and not rig.allowance and (since_s >= PROBE_EVERY_S or not self._has_probed):
            self._has_probed = True
            tokens = min(manifest.subjects[role].calibration.probe_tokens, longest)
            task = Task(f"{tidy.PROBE}-{prompts.nonce()}", notebook, role, drift_probe, parameters={"tokens": tokens})
            self.measure(task, rig, manifest, spare_until=float("inf"))

    def _attempt_without_swapping(self, task: Task, rig: Rig, manifest: Manifest) -> None:
        try:
            alone(rig, lambda: self._attempt(task, rig, manifest))
        except Swapping:
            # Loading a model can push idle programs out once. Only if it happens again is the size too large.
            rig.unload()
            alone(rig, lambda: self._attempt(task, rig, manifest))

    def _attempt(self, task: Task, rig: Rig, manifest: Manifest) -> None:
        started, clock = datetime.now(UTC), time.monotonic()
        trial = Trial(rig, manifest.subjects[task.role].calibration, task.repeat, seed=task.function.__name__)
        trial.stops_on_swapping = rig.can_cause_swapping
        stopped_by = None
        try:
            task.function(trial, **task.parameters)
            conditions = trial.finish()
        except (OtherClient, Swapping) as error:
            stopped_by, conditions = error, trial.conditions()
            conditions.other_client = isinstance(error, OtherClient)
        for sample in trial.samples:
            sample.tags = tidy.plain(sample.tags, taken=task.parameters)
        keys = itertools.chain([task.key], (f"{task.key}.{number}" for number in itertools.count(2)))
        key = next(key for key in keys if key not in self.attempts)
        record = task.record(key, rig.context, trial.samples, conditions)
        record.started, record.duration_s = started.isoformat(timespec="seconds"), round(time.monotonic() - clock, 3)
        record.stopped = stopped_by is not None
        store.append_trial(self._folder, record)
        self.attempts[record.key] = record
        if stopped_by:
            raise stopped_by


def _worth_another_attempt(attempt: TrialRecord, rig: Rig, manifest: Manifest, spare_until: float) -> bool:
    causes = disturbance.causes(attempt, manifest)
    if not (causes and rig.redoing_helps) or rig.allowance or time.time() + attempt.duration_s > spare_until:
        return False
    if disturbance.ON_BATTERY in causes and machine.on_battery():
        return False
    return disturbance.BUSY not in causes or rig.wait_for_calm(Watch())
