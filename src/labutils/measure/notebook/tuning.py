"""The `run` of the tuning notebook. Each of its trials gets a private server with the settings under test."""

import functools
import math
import re
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from statistics import median
from typing import Any

import pandas as pd
from matplotlib.axes import Axes

from labutils.common.errors import DiskFull, LabError, Overflow, Swapping, Truncated
from labutils.measure.calibration import expected_seconds
from labutils.measure.notebook.by_hand import ByHand
from labutils.measure.notebook.context import Context, InStudy
from labutils.measure.notebook.run import Run
from labutils.measure.notebook.trial_log import Task
from labutils.measure.trial import Trial
from labutils.plots.decisions import waiting_against_memory
from labutils.runs.conditions import Conditions
from labutils.runs.records import Role, TrialRecord
from labutils.servers import memory
from labutils.servers.server import ServerOptions
from labutils.servers.settings import candidates, instructions
from labutils.servers.settings.candidates import as_text, from_text
from labutils.servers.settings.trial_server import TrialConnection, UnknownSetting, expected_bytes, server_with

CONFIRMATIONS = 4  # trials on each side
TRIALS_IN_ALL = 22  # of the baseline's length, for which the minutes must last
SLOWEST = 3  # times the baseline's trial, after which one is given up
START_S = 1.5  # of a server
TRUNCATES, TOO_LARGE, TOO_SLOW, NO_TIME = "truncates", "does not fit in memory", "far slower, so stopped", "no time"


def open_tuning(
    name: str,
    title: str,
    run_dir: str | Path | None = None,
    *,
    server: str | None = None,
    model: str | None = None,
    minutes: float | None = None,
    role: Role | None = None,
) -> "Tuning":
    """Start a notebook that tries settings of Ollama or llama-server. It never uses a server that is running."""
    kind = server or "ollama"
    options = ServerOptions(
        model=model if kind == "ollama" else None
    )  # llama-server serves the one file that it is given
    context = InStudy.from_environment() or ByHand(name, run_dir, options, (), lambda: server_with(kind, model, {}))
    role = role or (context.replayed_parameters or {}).get("role", "main")
    run = Tuning(title, role, context, model, minutes)
    run.parameter("role", role, default=role)
    return run


class _NoTime(Exception):
    pass


@dataclass
class _Candidate:
    waits: dict[str, list[float]] = field(default_factory=dict)  # by stage, one for each trial
    memory_mb: list[float] = field(default_factory=list)
    duration_s: float = 0.0
    failure: str = ""

    @property
    def counted(self) -> list[float]:
        """The waits that are reported. Those of the confirmation took no part in choosing it."""
        return [] if self.failure else self.waits.get("confirmation") or self.waits.get("screening") or []


class Tuning(Run):
    """Settings are given as text, such as "OLLAMA_NUM_PARALLEL=2 OLLAMA_NEW_ENGINE=1"."""

    def __init__(self, title: str, role: Role, context: Context, model: str | None, minutes: float | None) -> None:
        super().__init__(title, 2_048, role, context)
        self.baseline = ""
        self._model_named, self._tried = model, dict[str, _Candidate]()
        self._budget_s = 60 * (minutes or 15)
        self._deadline = min(context.spare_until, time.time() + self._budget_s)
        self._only_replays = self.replays and minutes is None
        self._work: tuple[Callable[..., None], dict[str, Any]] | None = None
        self._kind = self.manifest.server.kind
        context.release_server()  # it holds the model in memory

    def affordable(self, sizes: Sequence[int]) -> bool:
        """Return whether the minutes allow a workload that reads prompts of these sizes, if none is cached."""
        seconds = expected_seconds(self.calibration, 0, sizes) + self.calibration.load_s + START_S
        fits = memory.fit_prompt(self.model, None, max(sizes))[0] >= max(sizes)
        return fits and seconds * TRIALS_IN_ALL <= self._budget_s

    def start(self, function: Callable[..., None], present: str, **parameters: Any) -> None:
        """Set the workload, and try it with the present settings. If they cut it, the baseline gets more context."""
        self._work, self.baseline = (function, parameters), present
        self.waiting(present)
        if self._tried[present].failure == TRUNCATES:
            context = min(2 ** self.longest.bit_length(), self.model.context or math.inf)
            self.baseline = as_text(candidates.with_room_for(from_text(present), self._kind, int(context)))
            self.waiting(self.baseline)

    def candidates(self, tried: Sequence[str] = (), only_tried: bool = False) -> list[str]:
        """Return the user's candidates, each entry as in "NAME=A,B", and then ours for this server."""
        changes = candidates.asked_candidates(tried, self._kind)
        changes += [] if only_tried else candidates.usual_candidates(self.manifest.server, self.model)
        base = from_text(self.baseline)
        whole = [candidates.with_change(base, change) for change in changes]
        return list(dict.fromkeys(as_text(settings) for settings in whole if settings != base))

    def together(self, one: str, other: str) -> str | None:
        """Return both candidates' changes at once, or None if they change the same setting."""
        first, second = self._change(one), self._change(other)
        base = from_text(self.baseline)
        return None if first.keys() & second.keys() else as_text(candidates.with_change(base, first | second))

    def _change(self, settings: str) -> dict[str, str]:
        base = from_text(self.baseline)
        return {name: value for name, value in from_text(settings).items() if base.get(name) != value}

    def waiting(self, settings: str, trials: int = 1, stage: str = "screening") -> list[float]:
        """Return the seconds of waiting in each of so many trials: fewer if time is short, and none if one failed."""
        assert self._work is not None
        function, parameters = self._work
        found = self._tried.setdefault(settings, _Candidate())
        if not found.failure and settings != self.baseline and not self._fits(settings):
            found.failure = f"{TOO_LARGE}, by our estimate"
        for count in range(len(found.waits.get(stage, [])) + 1, trials + 1):
            if found.failure:
                break
            try:
                samples = self.measure(function, count, settings=settings, stage=stage, **parameters)
            except _NoTime:
                self._draft.measuring = False
                break
            if not found.failure:
                found.waits[stage] = list(samples.groupby("trial").wait_s.sum())
                found.memory_mb += list(samples.memory_mb.dropna().tail(1)) if "memory_mb" in samples else []
        return [] if found.failure else found.waits.get(stage, [])

    def _fits(self, settings: str) -> bool:
        box = self.manifest.machine
        needed = expected_bytes(self.model, from_text(settings), self._kind, self.longest)
        return needed <= box.memory_bytes * (memory.METAL_SHARE if box.system.startswith("macOS") else 1)

    def results(self, best: str | None = None) -> pd.DataFrame:
        """Return a row for each candidate so far. The baseline has the number 0."""
        rows = []
        for number, settings in enumerate(dict.fromkeys([self.baseline, *self._tried])):
            found, change = self._tried[settings], self._change(settings)
            rows.append(
                {
                    "number": number,
                    "settings": settings,
                    "change": "the baseline" if number == 0 else as_text(change) or "your present context",
                    "status": found.failure or ("worked" if found.counted else NO_TIME),
                    "waiting_s": median(found.counted) if found.counted else math.nan,
                    "trials": len(found.counted),
                    "memory_mb": median(found.memory_mb) if found.memory_mb and found.counted else math.nan,
                    "quantised": candidates.is_quantised(from_text(settings)),
                    "is_best": settings == best,
                }
            )
        return pd.DataFrame(rows)

    def draw(self, results: pd.DataFrame) -> Axes:
        """Draw each candidate's waiting against its memory."""
        return waiting_against_memory(results)

    def explain(self, settings: str) -> None:
        """Leave what these settings cost beyond time, and the lines that apply them."""
        own = from_text(settings)
        if costs := instructions.other_costs(own, from_text(next(iter(self._tried)))):
            self.say("costs", " ".join(costs))
        for number, (where, lines) in enumerate(instructions.how_to_apply(own, self._kind).items()):
            self.say(f"where {number}", where)
            self.command(f"lines {number}", lines)

    def _tell(self, line: str) -> None:
        """A line for each of some thirty trials would bury the findings."""

    def _trial(self, task: Task, repeats: int) -> TrialRecord:
        settings = task.parameters["settings"]
        record = self._log.best(task.key, self.manifest) or self._measure(task, settings)
        self._tried[settings].failure, self._tried[settings].duration_s = record.failure, record.duration_s
        return record

    def _has_time_for(self, settings: str, stage: str) -> bool:
        durations = [found.duration_s + START_S for found in self._tried.values() if found.counted]
        if self._only_replays or not durations:
            return not self._only_replays and time.time() < self._deadline
        baseline_s = self._tried[self.baseline].duration_s + START_S
        to_confirm_s = CONFIRMATIONS * (baseline_s + min(durations)) if stage == "screening" else 0
        own_s = self._tried[settings].duration_s + START_S if self._tried[settings].counted else baseline_s
        is_first_candidate = len(durations) == 1
        return time.time() + own_s + (0 if is_first_candidate else to_confirm_s) < self._deadline

    def _measure(self, task: Task, settings: str) -> TrialRecord:
        if not self._has_time_for(settings, task.parameters["stage"]):
            raise _NoTime
        self._activity = f"{task.parameters['stage']}: {as_text(self._change(settings)) or 'the baseline'}"
        self._context.announce(self._activity, 0)
        baseline = self._tried[self.baseline]
        limit_s = SLOWEST * baseline.duration_s + 5 if baseline.counted and settings != self.baseline else math.inf
        started, give_up_at = time.time(), math.inf
        model = self._model_name
        with ExitStack() as stack:
            try:
                server = stack.enter_context(server_with(self._kind, model, from_text(settings)))
                name = server.real_name(self.model.name, self.model.digest) if self._kind == "ollama" else None
                connection = TrialConnection.to(server.connect(name), from_text(settings), self.longest)
                stack.enter_context(self._context.measuring(connection, lambda: self._activity))
                give_up_at = connection.give_up_at = min(time.time() + limit_s, self._deadline + 30)
                spare_until = self._deadline - self._budget_s / 2  # for trials that another program disturbed
                return self._log.measure(_with_memory(task, connection), connection, self.manifest, spare_until)
            except DiskFull:
                raise
            except LabError as error:
                if time.time() > self._deadline + 30:
                    raise _NoTime from None
                failure = TOO_SLOW if time.time() >= give_up_at else _failure_of(error)
        record = task.record(task.key, 0, [], Conditions())
        record.started = datetime.fromtimestamp(started, UTC).isoformat(timespec="seconds")
        record.duration_s, record.failure = round(time.time() - started, 3), failure
        return self._log.add(record)

    @property
    def _model_name(self) -> str:
        if self._kind == "llama-server" and not (self._model_named or self.model.builtin):
            raise LabError("Set `model` to the GGUF file, whose path a run does not keep.")
        return self.model.name if self.model.builtin else self._model_named or self.model.name


def _with_memory(task: Task, connection: TrialConnection) -> Task:
    @functools.wraps(task.function)
    def work(trial: Trial, settings: str, stage: str, **parameters: Any) -> None:
        trial.frees_memory = False
        task.function(trial, **parameters)
        if used := connection.memory_bytes():
            trial.samples[-1].tags["memory_mb"] = round(used / 1e6)

    return replace(task, function=work)


def _failure_of(error: LabError) -> str:
    if isinstance(error, Overflow | Truncated):
        return TRUNCATES
    if isinstance(error, Swapping) or re.search(r"memory|alloc", str(error), re.IGNORECASE):
        return TOO_LARGE
    if isinstance(error, UnknownSetting):
        return "unknown to this version"
    if "did not start" in str(error):
        return "the server did not start"
    status = re.search(r"HTTP \d+", str(error))
    return f"crashed ({status[0]})" if status else "crashed"
