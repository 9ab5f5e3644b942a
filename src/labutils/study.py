"""`labutils study`: choose the models, calibrate, plan, run the notebooks, and end with the report."""

import os
import shlex
import shutil
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from labutils import environment, machine, memory, notebooks, paths, plan, store, wording
from labutils.calibration import ENOUGH_S
from labutils.clients import ModelInfo, Ollama
from labutils.errors import DiskFull, LabError
from labutils.kernel import Kernel
from labutils.links import Link, other_links
from labutils.models import BUILTIN, DEFAULT_MODELS
from labutils.progress import duration
from labutils.schema import Manifest, Role, Settings
from labutils.session import Access, Session, open_session

if TYPE_CHECKING:
    from labutils.forecast import Forecast
    from labutils.results import SavedRun
    from labutils.schedule import Schedule

CALIBRATION_TOKENS = 102_000  # the most that calibrating one model sends
COUNTING_TOKENS = 2_000  # the same for an endpoint of --also, whose speed is not needed
TOKENS_MARGIN = 1.25  # requests with tools have no exact size beforehand
MOST_BYTES_PER_TOKEN = 8
_OPTIONS = {"main": "--tokens", "depth": "--depth"}


def run_study(folder: Path | None, settings: Settings, access: Access, only: Sequence[str] = ()) -> bool:
    """True if every notebook finished."""
    available = notebooks.discover()
    picked = notebooks.pick(only, available)
    report = None
    if folder is None:
        folder = paths.runs() / paths.stamp()
        report = paths.workspace() / "reports" / f"{folder.name}.pdf"
    is_new = not (folder / store.MANIFEST).exists()
    if is_new and folder.exists() and not all(file.name.startswith(".") for file in folder.iterdir()):
        raise LabError(f"{folder} holds other files and is not a run. Give --run a new or empty folder.")
    existed = folder.exists()
    study = _Study(folder, settings, access, available, report or folder / "report.pdf")
    with store.locked(folder):
        try:
            failures = study.measure(picked)
            for message in dict.fromkeys(map(str, failures)):
                print(f"Error: {message}", file=sys.stderr)
            if not any(isinstance(failure, DiskFull) for failure in failures):
                study.finish()
        except BaseException as error:
            begun = (folder / store.MANIFEST).exists()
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
    given: Settings  # on this command line; the manifest has the run's own
    access: Access
    files: dict[str, Path]
    report: Path

    def measure(self, picked: list[str]) -> list[LabError]:
        access = self.access
        with ExitStack() as stack:
            session = stack.enter_context(open_session(access, saves_memory=True))
            if session.location != "remote":
                stack.enter_context(machine.only_measurement(wait=True))
            manifest = environment.manifest_for(self.folder, session, self.given)
            names = picked or [name for name in manifest.plan if name in self.files] or list(self.files)
            _refuse_unused_options(access, names)
            models = self._choose_models(manifest, session, set(map(plan.role_of, names)))
            links = {role: Link.to(session, role, model) for role, model in models.items()}
            _choose_sizes(manifest, links)
            if plan.VISIBILITY in names:
                links |= other_links(links["main"], access, stack)
            if "main" in links:
                environment.note_meter(manifest, links["main"])
            paid = {role for role, link in links.items() if link.paid}
            if paid:
                allowance = stack.enter_context(access.confirm_cost(self._token_limit(manifest, links, names, paid)))
                for role in paid:
                    links[role].allowance = allowance

            budget_s = self._budget_s(manifest)
            deadline = time.time() + budget_s
            _calibrate(manifest, session, links, budget_s)
            kernel = stack.enter_context(Kernel())  # it starts while we plan, when nothing is timed
            from labutils.passes import Passes  # these import pandas, which can share the kernel's wait
            from labutils.schedule import Schedule

            schedule = Schedule(self.folder, manifest, names, self._forecast(manifest, links), adds_stages=not paid)
            schedule.plan_first_pass(deadline - time.time())
            self._print_plan(manifest, schedule, deadline - time.time())
            passes = Passes(
                folder=self.folder,
                manifest=manifest,
                schedule=schedule,
                session=session,
                links=links,
                kernel=kernel,
                files=self.files,
                own_data=self._own_data(),
                deadline=deadline,
                write_report=self._write_report,
            )
            return passes.run()

    def _choose_models(self, manifest: Manifest, session: Session, needed: set[Role]) -> dict[Role, ModelInfo]:
        main, depth = self.given.model, self.given.depth_model
        if "main" not in manifest.subjects:
            main = main or manifest.settings.model
        if "depth" not in manifest.subjects:
            depth = depth or manifest.settings.depth_model
            # Only Ollama can switch models, and asking for the built-in one means no downloads at all.
            shared = self.given.model or manifest.settings.model or ""
            if not depth and (shared.lower() == BUILTIN or not isinstance(session.client, Ollama)):
                depth = shared or None
        named: dict[Role, str | None] = {"main": main, "depth": depth}
        named = {role: name for role, name in named.items() if role in needed or (name and role in manifest.subjects)}
        sizes = _named_sizes(manifest.settings)
        for role, name in named.items():  # a size that cannot fit is refused before either model is downloaded
            default = DEFAULT_MODELS[role]
            if self.access.download and role in sizes and name in (None, default.name):
                memory.check_named_size(default, session.room(default), sizes[role], deep=role == "depth")
        wanted = plan.DEFAULT_SIZES | sizes
        return {
            role: environment.choose_model(
                self.folder, manifest, session, role, name, self.access.download, wanted[role]
            )
            for role, name in named.items()
        }

    def _budget_s(self, manifest: Manifest) -> float:
        """Asking for minutes or repeats gives this command the whole time. Otherwise a run has what it has left."""
        budget_s = 60 * (manifest.settings.minutes or plan.MINUTES)
        if self.given.minutes or self.given.repeats:
            return budget_s
        attempts, _ = store.read_trials(self.folder)
        return budget_s - sum(attempt.duration_s for attempt in attempts.values())

    def _own_data(self) -> dict[str, dict[str, Any]]:
        """By notebook, the parameters that the plan does not keep, and the executed notebook neither."""
        access = self.access
        traces = access.traces and str(access.traces.absolute())
        logs = [str(log.absolute()) for log in access.logs]
        return {
            plan.AGENTS: {"recordings": str(paths.recordings())},
            plan.TRACES: {"traces": traces, "logs": logs, "download": access.download},
        }

    def _forecast(self, manifest: Manifest, links: dict[Role, Link]) -> "Forecast":
        from labutils.dry_run import DryRun, dry_run
        from labutils.forecast import Forecast

        own_data = self._own_data()

        def run_dry(name: str, sizes: dict[str, Any]) -> DryRun:
            counts = [count.parameter for count in plan.counts(name, manifest)]
            return dry_run(self.files[name], sizes | own_data.get(name, {}), counts, manifest, links)

        return Forecast(self.folder, manifest, run_dry)

    def _token_limit(self, manifest: Manifest, links: dict[Role, Link], names: list[str], paid: set[Role]) -> int:
        tokens, longest = self._forecast(manifest, links).most_tokens(names, paid)
        new = paid - manifest.subjects.keys()
        calibrating = sum(CALIBRATION_TOKENS if role in DEFAULT_MODELS else COUNTING_TOKENS for role in new)
        return round(TOKENS_MARGIN * tokens) + calibrating + MOST_BYTES_PER_TOKEN * longest

    def _print_plan(self, manifest: Manifest, schedule: "Schedule", seconds_left: float) -> None:
        from labutils.schedule import describe

        reached = schedule.estimate(seconds_left)
        facts = [f"{name}: {value}" for name, value in wording.facts(manifest).items()]
        print("", *facts, *(f"\nNOTE: {notice}" for notice in wording.model_notices(manifest)), sep="\n")
        print(f"\nPlan: about {duration(schedule.seconds(seconds_left))}, saved in {_shown(self.folder)}")
        for name, parameters in reached.items():
            seconds = manifest.plan[name].seconds
            print(f"  {name:<20}{'not estimated' if seconds is None else duration(seconds):>9}  {describe(parameters)}")
        print(
            f"Every notebook has a result after about {duration(schedule.first_pass_seconds())}, and the rest adds "
            f"repeats. {_shown(self.report)} is rewritten as results arrive, so you can stop with Ctrl-C.",
            *manifest.cuts,
            sep="\n",
            flush=True,
        )

    def _write_report(self) -> "SavedRun":
        from labutils.report import study_pdf
        from labutils.results import read_run

        run = read_run(self.folder)
        store.write_json(self.folder / "claims.json", list(run.outcomes.values()))
        pdf = study_pdf(run)
        for target in {self.folder / "report.pdf", self.report}:
            store.write(target, pdf)
        return run

    def finish(self) -> None:
        from labutils import report, tidy

        run = self._write_report()
        for name, table in {"samples": run.requests, "trials": run.trials, "left_out": run.left_out}.items():
            store.write(self.folder / "tables" / f"{name}.csv", tidy.csv(table))
        print()
        for row in report.headlines(run):
            print("{id:<14}{verdict:<16}published {published}; here {measured}".format(**row))
        print(*run.progress_notices, *run.warnings, f"Report: {_shown(self.report)}", sep="\n")


def _refuse_unused_options(access: Access, names: list[str]) -> None:
    if plan.VISIBILITY not in names and access.also:
        raise LabError(f"--also is for {plan.VISIBILITY}, which this run leaves out. Add it to --only.")
    if plan.TRACES not in names and (access.traces or access.logs):
        raise LabError(f"--traces and --logs are for {plan.TRACES}, which this run leaves out. Add it to --only.")


def _named_sizes(settings: Settings) -> dict[Role, int]:
    return {role: size for role, size in {"main": settings.tokens, "depth": settings.depth}.items() if size}


def _choose_sizes(manifest: Manifest, links: dict[Role, Link]) -> None:
    """Give each model that is new to the run its longest prompt. Memory does not lower one that the user named."""
    named = _named_sizes(manifest.settings)
    for role, link in links.items():
        if role in manifest.sizes:
            continue
        deep, default = role == "depth", plan.DEFAULT_SIZES[role]
        if role in named:
            manifest.sizes[role] = named[role]
            if warning := memory.check_named_size(link.model, link.room, named[role], deep):
                print(f"Warning: {warning}", flush=True)
        else:
            manifest.sizes[role], cause = memory.fit_prompt(link.model, link.room, default, deep)
            if cause:
                manifest.cuts.append(f"{_OPTIONS[role]} lowered from {default:,} to {manifest.sizes[role]:,}: {cause}.")


def _calibrate(manifest: Manifest, session: Session, links: dict[Role, Link], budget_s: float) -> None:
    # Depth first: if both are one model, its calibration serves both.
    new = sorted(role for role in links if role in DEFAULT_MODELS and role not in manifest.subjects)
    if new:
        print(f"Calibrating {' and '.join(dict.fromkeys(links[role].model.name for role in new))} ...", flush=True)
    for role in new:
        session.keep_only(role)
        enough_s = min(ENOUGH_S, budget_s / 150)
        if role == "depth":  # its estimate reaches ten times as far beyond the longest read
            enough_s *= 3
        environment.add_subject(manifest, role, links[role], manifest.sizes[role], enough_s)


def _how_to_continue(folder: Path) -> str:
    option = "RUN=" if "MAKELEVEL" in os.environ else "--run "
    return f"To continue this run, repeat the command with {option}{shlex.quote(_shown(folder))}"


def _shown(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
