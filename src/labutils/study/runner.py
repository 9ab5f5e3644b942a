"""A study from start to end: connect, calibrate, plan, run the notebooks, and write the report."""

import os
import shlex
import shutil
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from labutils.clients.allowance import ask_for_allowance
from labutils.common import paths
from labutils.common.errors import DiskFull, LabError
from labutils.measure.calibration import ENOUGH_S
from labutils.measure.manifest import add_endpoint, manifest_for, note_meter
from labutils.measure.other_endpoints import other_endpoints
from labutils.runs import run_folder
from labutils.runs.records import Manifest, Role, Settings
from labutils.servers import machine, memory
from labutils.servers.connection import Connection
from labutils.servers.models import DEFAULT_MODELS
from labutils.servers.server import Server, ServerOptions, open_server
from labutils.study import notebooks, plan
from labutils.study.kernel import Kernel
from labutils.study.settings import apply_settings, choose_sizes, connect_models

CALIBRATION_TOKENS = 102_000  # the most that calibrating one model sends
COUNTING_TOKENS = 2_000  # the same for an endpoint of --also, whose speed is not needed
TOKENS_MARGIN = 1.25  # requests with tools have no exact size beforehand
MOST_BYTES_PER_TOKEN = 8


@dataclass(frozen=True)
class StudyRequest:
    """What the user asks of a study. Only `settings` is stored in the run."""

    server: ServerOptions
    settings: Settings
    only: Sequence[str] = ()  # the notebooks to run
    also: Sequence[str] = ()  # further endpoints, each as URL[,model=NAME][,key-env=NAME][,flag=on|off]
    traces: Path | None = None
    logs: Sequence[Path] = ()
    prompt: Path | None = None  # the user's own system prompt
    prompt_tokens: int = 0  # roughly
    show_text: bool = False


def run_study(folder: Path | None, request: StudyRequest) -> bool:
    """Start a run, or continue the one in `folder`. Return whether every notebook finished."""
    available = notebooks.discover()
    picked = notebooks.pick(request.only, available)
    if folder is None:
        folder = paths.runs() / paths.timestamp()
        report = paths.reports() / f"{folder.name}.pdf"
    else:
        report = folder / "report.pdf"
    run_folder.refuse_to_measure_into(folder)
    existed = folder.exists()
    study = _Study(folder, request, available, report)
    with run_folder.locked(folder):
        try:
            failures = study.measure(picked)
            for message in dict.fromkeys(map(str, failures)):
                print(f"Error: {message}", file=sys.stderr)
            if not any(isinstance(failure, DiskFull) for failure in failures):
                study.finish()
        except BaseException as error:
            begun = run_folder.is_run(folder)
            if begun and isinstance(error, KeyboardInterrupt):
                with suppress(LabError, OSError):
                    study.finish()
            if begun and not isinstance(error, LabError):
                print(f"\n{_how_to_continue(folder)}", file=sys.stderr)
            elif not begun and not existed:
                shutil.rmtree(folder, ignore_errors=True)
            raise
    if failures:
        print(_how_to_continue(folder), file=sys.stderr)
    return not failures


@dataclass
class _Study:
    folder: Path
    request: StudyRequest
    files: dict[str, Path]
    report: Path

    def measure(self, picked: list[str]) -> list[LabError]:
        request = self.request
        with ExitStack() as stack:
            server = stack.enter_context(open_server(request.server, saves_memory=True))
            if server.location != "remote":
                stack.enter_context(machine.only_measurement(wait=True))
            manifest = manifest_for(self.folder, server)
            apply_settings(self.folder, manifest, request.settings, server)
            names = picked or [name for name in manifest.plan if name in self.files] or list(self.files)
            names = [name for name in names if name != plan.MY_PROMPT] + [plan.MY_PROMPT] * bool(request.prompt)
            _refuse_unused_options(request, names, picked)
            roles = set(map(plan.role_of, names))
            connections = connect_models(
                self.folder, manifest, request.settings, server, roles, request.server.download
            )
            choose_sizes(manifest, connections)
            if request.prompt:
                _refuse_long_prompt(request.prompt_tokens, connections["main"])
            if any(name.startswith(plan.VISIBILITY) for name in names):
                connections |= other_endpoints(connections["main"], request.also, stack)
            if "main" in connections:
                note_meter(manifest, connections["main"])
            paid = {role for role, connection in connections.items() if connection.paid}
            if paid:
                limit = self._token_limit(manifest, connections, names, paid)
                allowance = stack.enter_context(ask_for_allowance(limit, request.server.yes))
                for role in paid:
                    connections[role].allowance = allowance

            budget_s = self._budget_s(manifest)
            deadline = time.time() + budget_s
            _calibrate(manifest, server, connections, budget_s)
            kernel = stack.enter_context(Kernel())  # it starts while we plan, when nothing is timed
            return self._plan_and_run(manifest, server, connections, names, kernel, deadline)

    def _plan_and_run(
        self,
        manifest: Manifest,
        server: Server,
        connections: dict[Role, Connection],
        names: list[str],
        kernel: Kernel,
        deadline: float,
    ) -> list[LabError]:
        # These import pandas and matplotlib, which takes a second that the kernel needs for its start anyway.
        from labutils.study import outputs
        from labutils.study.forecast import Forecast
        from labutils.study.passes import Passes
        from labutils.study.schedule import Schedule

        forecast = Forecast(self.folder, manifest, connections, self.files, self._own_data())
        is_free = not any(connection.paid for connection in connections.values())
        schedule = Schedule(self.folder, manifest, names, forecast, adds_stages=is_free)
        schedule.plan_first_pass(deadline - time.time())
        outputs.print_plan(self.folder, self.report, manifest, schedule, deadline - time.time())
        passes = Passes(
            folder=self.folder,
            manifest=manifest,
            schedule=schedule,
            server=server,
            connections=connections,
            kernel=kernel,
            files=self.files,
            own_data=self._own_data(),
            deadline=deadline,
            write_report=lambda: outputs.write_report(self.folder, self.report),
        )
        return passes.run()

    def finish(self) -> None:
        from labutils.study.outputs import write_results

        write_results(self.folder, self.report)

    def _budget_s(self, manifest: Manifest) -> float:
        """Return this command's time: all of it if minutes or repeats were asked for, else what the run has left."""
        budget_s = 60 * (manifest.settings.minutes or plan.MINUTES)
        if self.request.settings.minutes or self.request.settings.repeats:
            return budget_s
        attempts, _ = run_folder.read_trials(self.folder)
        return budget_s - sum(attempt.duration_s for attempt in attempts.values())

    def _own_data(self) -> dict[str, dict[str, Any]]:
        """Return, by notebook, the parameters that point at the user's own data. The run folder keeps none of them."""
        request = self.request
        traces = request.traces and str(request.traces.absolute())
        logs = [str(log.absolute()) for log in request.logs]
        return {
            plan.AGENTS: {"recordings": str(paths.recordings())},
            plan.TRACES: {"traces": traces, "logs": logs, "download": request.server.download},
            plan.MY_PROMPT: {
                "prompt": request.prompt and str(request.prompt.absolute()),
                "show_text": request.show_text,
            },
        }

    def _token_limit(
        self, manifest: Manifest, connections: dict[Role, Connection], names: list[str], paid: set[Role]
    ) -> int:
        from labutils.study.forecast import Forecast

        forecast = Forecast(self.folder, manifest, connections, self.files, self._own_data())
        tokens, longest = forecast.most_tokens(names, paid)
        new = paid - manifest.endpoints.keys()
        calibrating = sum(CALIBRATION_TOKENS if role in DEFAULT_MODELS else COUNTING_TOKENS for role in new)
        return round(TOKENS_MARGIN * tokens) + calibrating + MOST_BYTES_PER_TOKEN * longest


def _refuse_long_prompt(tokens: int, connection: Connection) -> None:
    limit, cause = memory.fit_prompt(connection.model, connection.room, tokens)
    if limit < tokens:
        raise LabError(
            f"Your prompt has about {tokens:,} tokens, and only {limit:,} fit: {cause}. "
            "Shorten it, or use another model."
        )


def _refuse_unused_options(request: StudyRequest, names: list[str], picked: list[str]) -> None:
    if plan.MY_PROMPT in picked and not request.prompt:
        raise LabError(f"{plan.MY_PROMPT} measures your own prompt. Name its file with --prompt.")
    if plan.VISIBILITY not in names and request.also:
        raise LabError(f"--also is for {plan.VISIBILITY}, which this run leaves out. Add it to --only.")
    if plan.TRACES not in names and (request.traces or request.logs):
        raise LabError(f"--traces and --logs are for {plan.TRACES}, which this run leaves out. Add it to --only.")


def _calibrate(manifest: Manifest, server: Server, connections: dict[Role, Connection], budget_s: float) -> None:
    # Depth first: if both are one model, its calibration serves both.
    new = sorted(role for role in connections if role in DEFAULT_MODELS and role not in manifest.endpoints)
    if new:
        print(
            f"Calibrating {' and '.join(dict.fromkeys(connections[role].model.name for role in new))} ...", flush=True
        )
    for role in new:
        server.keep_only(role)
        enough_s = min(ENOUGH_S, budget_s / 150)
        if role == "depth":  # its estimate reaches ten times as far beyond the longest read
            enough_s *= 3
        add_endpoint(manifest, role, connections[role], manifest.sizes[role], enough_s)


def _how_to_continue(folder: Path) -> str:
    option = "RUN=" if "MAKELEVEL" in os.environ else "--run "
    return f"To continue this run, repeat the command with {option}{shlex.quote(paths.shown(folder))}"
