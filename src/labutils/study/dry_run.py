"""Finds out what a notebook will send, and for how long, by running its trials against a pretend server.

Nothing is sent or saved. The notebook's code runs only as far as its last call of `measure`, in an empty folder.
"""

import io
import os
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import chdir, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import matplotlib
import msgspec
import pandas as pd

from labutils import prompts
from labutils.analysis.cost_model import CostModel
from labutils.clients.address import Address
from labutils.clients.base import Client
from labutils.clients.http import OnToken
from labutils.clients.usage import Json
from labutils.common.errors import LabError
from labutils.measure.notebook.context import PASS_VARIABLE, Context, InStudy
from labutils.measure.notebook.run import Run
from labutils.measure.notebook.trial_log import Task
from labutils.measure.trial import Trial
from labutils.runs.conditions import Conditions
from labutils.runs.records import Calibration, EndpointRecord, Group, Manifest, Role, TrialRecord
from labutils.runs.server_facts import ModelInfo, Reply
from labutils.servers.connection import Connection
from labutils.study.notebook_code import run_until_measured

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
    notebook: Path,
    parameters: Mapping[str, Any],
    counts: list[str],
    manifest: Manifest,
    connections: Mapping[Role, Connection],
) -> DryRun:
    """Return the experiments that a notebook would measure with these parameters.

    `counts` names the parameters that are numbers of trials. Their values make no difference.
    """
    found = DryRun()
    markers = dict(enumerate(counts, FIRST_MARKER))
    uncalibrated = {
        role: EndpointRecord(
            server=connection.server,
            flag=connection.flag,
            model=connection.model,
            calibration=_assumed_calibration(connection, manifest),
        )
        for role, connection in connections.items()
    }
    manifest = msgspec.structs.replace(manifest, endpoints=uncalibrated | manifest.endpoints)

    def open_pretend_run(title: str, longest: int, role: Role, context: Context) -> _PretendRun:
        return _PretendRun(title, longest, role, context, manifest, markers, found)

    pretend_pass = InStudy(
        notebook=notebook.stem, file="", connections={}, spare_until=0, run_dir=".", activity_file="", drafts=True
    )

    matplotlib.use("agg")  # on a Mac, the default would open windows
    given = {**parameters, **{name: marker for marker, name in markers.items()}}
    with (
        tempfile.TemporaryDirectory() as scratch,
        chdir(scratch),
        _without_seaborn(),
        mock.patch("labutils.measure.notebook.run.Run", open_pretend_run),
        mock.patch.dict(os.environ, {PASS_VARIABLE: msgspec.json.encode(pretend_pass).decode()}),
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


@contextmanager
def _without_seaborn() -> Iterator[None]:
    """Let a notebook's first looks at its samples do nothing. Importing seaborn and drawing them takes seconds."""
    if "seaborn" in sys.modules:
        yield
        return
    sys.modules["seaborn"] = mock.MagicMock()
    try:
        yield
    finally:
        del sys.modules["seaborn"]


def _assumed_calibration(connection: Connection, manifest: Manifest) -> Calibration:
    """Return that of the same model on another API, as with Ollama's second one, or else a nominal one."""
    same = (endpoint.calibration for endpoint in manifest.endpoints.values() if endpoint.model == connection.model)
    return next(same, NOMINAL)


class _PretendServer(Client):
    """Answers at once with what the calibration expects, and adds up the time that it would have taken."""

    def __init__(self, endpoint: EndpointRecord) -> None:
        self.server, self._model, self._calibration = endpoint.server, endpoint.model, endpoint.calibration
        self._announced: tuple[int, int] | None = None
        self.seconds, self.tokens, self._requests = 0.0, 0, 0

    def connection(self, longest: int) -> Connection:
        model = self._model
        unsized = Connection(
            address=Address(""), server=self.server, location="remote", name=model.name, model=model, owner=0
        )
        connection = unsized.sized_for(longest)
        connection.client, connection.announce = self, self._expect
        return connection

    def _expect(self, case: str, cached: int, total: int) -> None:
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
        self,
        title: str,
        longest: int,
        role: Role,
        context: Context,
        manifest: Manifest,
        markers: dict[int, str],
        found: DryRun,
    ) -> None:
        super().__init__(title, longest, role, context)
        self.manifest = manifest
        self._markers, self._found = markers, found

    def _trials(self, group_id: str, group: Group, tasks: list[Task]) -> list[TrialRecord]:
        if not tasks:
            return []
        task = tasks[0]
        endpoint = self.manifest.endpoints[task.role]
        server = _PretendServer(endpoint)
        connection = server.connection(self.longest)
        trial = Trial(connection, endpoint.calibration, seed=group.experiment)
        with mock.patch.object(time, "sleep", server.sleep):
            task.function(trial, **task.parameters)
        counted_by = self._markers.get(len(tasks))
        self._found.experiments.append(
            Experiment(group_id, task.role, counted_by, len(tasks), server.seconds, server.tokens)
        )
        self._found.longest = max(self._found.longest, self.longest)
        return [task.record(task.key, connection.context, trial.samples, Conditions())]

    def cost_model(self) -> CostModel:
        assert self.calibration.cost is not None
        return self.calibration.cost

    def derived(self, name: str, fresh: pd.DataFrame | None) -> tuple[pd.DataFrame | None, bool]:
        return super().derived(name, None) if fresh is None else (fresh, False)

    def _leave_nothing(self, *_: Any, **__: Any) -> None:
        pass

    judge = skip = say = disagree = advise = command = figure = table = require_hit = finish = _leave_nothing
