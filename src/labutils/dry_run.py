"""Finds out what a notebook will send, and for how long, by running its trials against a pretend server.

Nothing is sent or saved. The notebook's code runs only as far as its last call of `measure`, in an empty folder.
"""

import io
import sys
import tempfile
import time
import warnings
from collections.abc import Mapping
from contextlib import chdir, redirect_stderr, redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import matplotlib
import msgspec
import pandas as pd

from labutils import memory, prompts
from labutils.clients import Client, Json, ModelInfo, Reply
from labutils.clients.base import OnToken
from labutils.cost import CostModel
from labutils.errors import LabError
from labutils.links import Link
from labutils.notebook_code import run_until_measured
from labutils.rig import Rig
from labutils.run import Run
from labutils.schema import Calibration, Manifest, Role, Subject, TrialRecord
from labutils.trial import Trial
from labutils.trial_log import Task
from labutils.watch import Conditions

BYTES_PER_TOKEN = 4
MOST_REQUESTS = 5_000  # a trial that waits for a real server to do something would never end
OWN_WORK_S = 0.004  # our checks around each request
# Each count is given a value of its own from here up, which shows the experiments that it governs.
FIRST_MARKER = 101
# Stands in before a model is calibrated, when only the tokens are wanted.
NOMINAL = Calibration(
    sizer=prompts.Sizer(smallest=40, per_message=5, per_word=1, per_character=1),
    counts_new_only=False,
    reports_cached=True,
    has_timer=False,
    cost=CostModel(a=0.04, b=1e-4, c=0, d=0, longest=0),
)


@dataclass(frozen=True)
class Experiment:
    """The trials of one call to `measure`."""

    group_id: str
    role: Role
    counted_by: str | None  # the notebook's parameter that gives their number
    repeats: int  # their number, where no parameter does
    seconds: float  # for one trial
    tokens: int  # prompt tokens in one trial, cached or not

    def count(self, parameters: Mapping[str, Any]) -> int:
        return parameters[self.counted_by] if self.counted_by else self.repeats


@dataclass
class DryRun:
    experiments: list[Experiment] = field(default_factory=list)
    longest: int = 0
    failed: bool = False  # the notebook's code raised, so there may be more experiments than these


def dry_run(
    notebook: Path, parameters: Mapping[str, Any], counts: list[str], manifest: Manifest, links: Mapping[Role, Link]
) -> DryRun:
    """`counts` names the parameters that are numbers of trials. Their values make no difference."""
    found = DryRun()
    markers = dict(enumerate(counts, FIRST_MARKER))
    subjects = {
        role: Subject(server=link.server, flag=link.flag, model=link.model, calibration=_stand_in(link, manifest))
        for role, link in links.items()
    }
    manifest = msgspec.structs.replace(manifest, subjects=subjects | manifest.subjects)

    def open_pretend_run(name: str, title: str, folder: Any, longest: int, role: Role, *_: Any) -> _PretendRun:
        return _PretendRun(notebook.stem, longest, role, manifest, markers, found)

    matplotlib.use("agg")  # on a Mac, the default would open windows
    given = {**parameters, **{name: marker for marker, name in markers.items()}}
    with (
        tempfile.TemporaryDirectory() as scratch,
        chdir(scratch),
        mock.patch("labutils.run.Run", open_pretend_run),
        mock.patch.object(sys, "path", [str(notebook.parent), *sys.path]),
        mock.patch.object(sys, "stdin", io.StringIO()),
        redirect_stdout(io.StringIO()),
        redirect_stderr(io.StringIO()),
        warnings.catch_warnings(action="ignore"),
    ):
        try:
            run_until_measured(notebook, {"run_dir": scratch, **given})
        except (Exception, SystemExit):  # the real run will report it
            found.failed = True
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")
    return found


def _stand_in(link: Link, manifest: Manifest) -> Calibration:
    """Ollama's second API serves a model that is calibrated already."""
    same = (subject.calibration for subject in manifest.subjects.values() if subject.model == link.model)
    return next(same, NOMINAL)


class _PretendServer(Client):
    """Answers at once with what the calibration expects, and adds up the time that it would have taken."""

    def __init__(self, subject: Subject) -> None:
        self.server, self._calibration = subject.server, subject.calibration
        self._announced: tuple[int, int] | None = None
        self.seconds, self.tokens, self._requests = 0.0, 0, 0

    def expect(self, case: str, cached: int, total: int) -> None:
        self._announced = cached, total

    def sleep(self, seconds: float) -> None:
        self.seconds += seconds

    def model_info(self, name: str) -> ModelInfo | None:
        return None

    def chat(self, model: str, chat: Json, context: int | None, limit: int = 1, on_token: OnToken = None) -> Reply:
        self._requests += 1
        if self._requests > MOST_REQUESTS:
            raise LabError("The trial does not end on a pretend server.")
        calibration = self._calibration
        cached, total = self._announced or (0, len(msgspec.json.encode(chat)) // BYTES_PER_TOKEN)
        self._announced = None
        cost = calibration.cost or NOMINAL.cost
        assert cost is not None
        wait_s = float(cost.seconds(cached, total))
        total_s = wait_s + (limit - 1) * calibration.output_s
        self.seconds += total_s + OWN_WORK_S
        self.tokens += total
        return Reply(
            prompt_tokens=total,
            cached_tokens=cached if calibration.reports_cached else None,
            output_tokens=limit,
            prefill_s=wait_s,
            load_s=calibration.load_s,
            wait_s=wait_s,
            total_s=total_s,
            fields={"usage.prompt_tokens": total},
        )

    def unload(self, model: str) -> None:
        self.seconds += self._calibration.load_s


class _PretendRun(Run):
    """What `open_run` returns in a dry run. Each experiment gives one pretend trial, and findings go nowhere."""

    def __init__(
        self, name: str, longest: int, role: Role, manifest: Manifest, markers: dict[int, str], found: DryRun
    ) -> None:
        self.name, self.folder, self.manifest = name, Path.cwd(), manifest
        self.model, self.calibration = manifest.subjects[role].model, manifest.subjects[role].calibration
        self._longest, self._role, self._markers, self._found = longest, role, markers, found
        self._rigs = {}

    def _trials(self, group_id: str, source: str, experiment: str, tasks: list[Task]) -> list[TrialRecord]:
        if not tasks:
            return []
        task = tasks[0]
        subject = self.manifest.subjects[task.role]
        server, context = _PretendServer(subject), memory.context_for(self._longest, subject.model)
        rig = Rig(server, subject.model.name, subject.model, context, server.expect, stored_tokens=context)
        trial = Trial(rig, subject.calibration, seed=experiment)
        with mock.patch.object(time, "sleep", server.sleep):
            task.function(trial, **task.parameters)
        counted_by = self._markers.get(len(tasks))
        self._found.experiments.append(
            Experiment(group_id, task.role, counted_by, len(tasks), server.seconds, server.tokens)
        )
        self._found.longest = max(self._found.longest, self._longest)
        return [task.record(task.key, context, trial.samples, Conditions())]

    def endpoints(self) -> dict[Role, Subject]:
        return {role: subject for role, subject in self.manifest.subjects.items() if role != "depth"}

    def cost_model(self) -> CostModel:
        assert self.calibration.cost is not None
        return self.calibration.cost

    def derived(self, name: str, fresh: pd.DataFrame | None) -> tuple[pd.DataFrame | None, bool]:
        return fresh, False

    def _leave_nothing(self, *_: Any, **__: Any) -> None:
        pass

    judge = skip = say = figure = table = _leave_nothing
