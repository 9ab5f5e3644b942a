"""`labutils study`: calibrate, plan, run each notebook, and end with the report."""

import os
import shlex
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from labutils import environment, notebooks, paths, plan, store, wording
from labutils.calibration import ENOUGH_S
from labutils.clients import ModelInfo, Ollama
from labutils.errors import DiskFull, LabError, ServerGone, Truncated
from labutils.links import HANDOVER, Handover, Link, other_links
from labutils.privacy import scrub
from labutils.progress import duration, ticking
from labutils.schema import Findings, Manifest, Role, Settings
from labutils.session import BUILTIN, DEFAULT_MODELS, Access, Session, open_session

CALIBRATION_TOKENS = 102_000  # the most that calibrating one model sends


def run_study(folder: Path | None, settings: Settings, access: Access, only: Sequence[str] = ()) -> bool:
    """True if every notebook finished."""
    available = notebooks.discover()
    picked = notebooks.pick(only, available)
    copy_to_reports = folder is None
    folder = folder or paths.runs() / paths.stamp()
    is_new = not (folder / store.MANIFEST).exists()
    if is_new and folder.exists() and not all(file.name.startswith(".") for file in folder.iterdir()):
        raise LabError(f"{folder} holds other files and is not a run. Give --run a new or empty folder.")
    existed = folder.exists()
    with store.locked(folder):
        try:
            failures = _measure(folder, settings, access, available, picked)
            for message in dict.fromkeys(map(str, failures)):
                print(f"Error: {message}", file=sys.stderr)
            if not any(isinstance(failure, DiskFull) for failure in failures):
                _finish(folder, copy_to_reports)
        except BaseException as error:
            begun = (folder / store.MANIFEST).exists()
            if begun and not isinstance(error, LabError):
                print(f"\n{_how_to_continue(folder)}", file=sys.stderr)
            elif not begun and not existed:
                shutil.rmtree(folder, ignore_errors=True)
            raise
    if failures:
        print(_how_to_continue(folder), file=sys.stderr)
    return not failures


def _measure(
    folder: Path, settings: Settings, access: Access, available: dict[str, Path], picked: list[str]
) -> list[LabError]:
    with ExitStack() as stack:
        session = stack.enter_context(open_session(access))
        manifest = environment.manifest_for(folder, session, settings)
        names = picked or [name for name in manifest.plan if name in available] or list(available)
        models = _models(folder, manifest, session, settings, access, set(map(plan.role_of, names)))
        links = {role: Link.to(session, role, model) for role, model in models.items()}
        if plan.VISIBILITY in names:
            links |= other_links(links["main"], access, stack)
        elif access.also:
            raise LabError(f"--also is for {plan.VISIBILITY}, which this run leaves out. Add it to --only.")
        if plan.TRACES not in names and (access.traces or access.logs):
            raise LabError(f"--traces and --logs are for {plan.TRACES}, which this run leaves out. Add it to --only.")
        _prepare(folder, manifest, session, links, access, names)
        left = _seconds_left(folder, manifest, names)
        _print_plan(folder, manifest, left)
        return _run_notebooks(folder, manifest, session, links, access, available, left)


def _how_to_continue(folder: Path) -> str:
    option = "RUN=" if "MAKELEVEL" in os.environ else "--run "
    return f"To continue this run, repeat the command with {option}{shlex.quote(_shown(folder))}"


def _shown(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def _prepare(
    folder: Path, manifest: Manifest, session: Session, links: dict[Role, Link], access: Access, names: list[str]
) -> None:
    """Plan the notebooks that the run has no plan for yet, asking first if that may cost money."""
    started, settings = time.monotonic(), manifest.settings
    models = {role: link.model for role, link in links.items() if role in DEFAULT_MODELS}
    unplanned = [name for name in names if name not in manifest.plan]
    sizes, limits = _sizes(session, models, settings) if unplanned else ({}, [])
    wanted = plan.Scale(
        sizes.get("main", plan.TOKENS), sizes.get("depth", plan.DEPTH), settings.repeats or plan.REPEATS
    )
    wanted = replace(wanted, recorded=any(paths.recordings().glob("*/agent.json")))
    paid = {role for role, link in links.items() if link.paid}
    if paid:
        billed = [name for name in names if plan.role_of(name) in paid]
        tokens = sum(manifest.plan[name].tokens or 0 for name in billed if name in manifest.plan)
        tokens += plan.tokens_sent([name for name in billed if name in unplanned], wanted)
        tokens += CALIBRATION_TOKENS * len(paid & models.keys() - manifest.subjects.keys())
        tokens += plan.LISTED_ENDPOINT_TOKENS * len(paid - models.keys())
        access.confirm_cost(tokens, unknown=[name for name in billed if name not in plan.WORK])
        started = time.monotonic()
    if unplanned:
        budget_s = 60 * (settings.minutes or plan.MINUTES)
        print(f"Calibrating {' and '.join(dict.fromkeys(model.name for model in models.values()))} ...", flush=True)
        for role in sorted(models):  # depth first: if both are one model, its calibration serves both
            environment.add_subject(manifest, role, links[role], sizes[role], min(ENOUGH_S, budget_s / 150))
        calibrations = {role: subject.calibration for role, subject in manifest.subjects.items()}
        reloads = any(model.stores_prompts and not model.builtin for model in models.values())
        budget_s -= time.monotonic() - started
        wanted = replace(wanted, metered=bool(manifest.meter))
        steps, cuts = plan.make_plan(unplanned, wanted, calibrations, budget_s, reloads)
        manifest.plan |= steps
        manifest.cuts += limits + cuts
        store.write_json(folder / store.MANIFEST, manifest)


def _models(
    folder: Path, manifest: Manifest, session: Session, given: Settings, access: Access, needed: set[Role]
) -> dict[Role, ModelInfo]:
    main, depth = given.model, given.depth_model
    if "main" not in manifest.subjects:
        main = main or manifest.settings.model
    if "depth" not in manifest.subjects:
        depth = depth or manifest.settings.depth_model
        # Only Ollama can switch models, and asking for the built-in one means no downloads at all.
        shared = given.model or manifest.settings.model or ""
        if not depth and (shared.lower() == BUILTIN or not isinstance(session.client, Ollama)):
            depth = shared or None
    named: dict[Role, str | None] = {"main": main, "depth": depth}
    return {
        role: environment.choose_model(folder, manifest, session, role, name, access.download)
        for role, name in named.items()
        if role in needed or (name and role in manifest.subjects)
    }


def _sizes(session: Session, models: dict[Role, ModelInfo], settings: Settings) -> tuple[dict[Role, int], list[str]]:
    """The headline sizes that context and memory allow. A size that the user named is not lowered."""
    sizes, limits = {}, []
    for role, model in models.items():
        option, named, default = (
            ("--depth", settings.depth, plan.DEPTH) if role == "depth" else ("--tokens", settings.tokens, plan.TOKENS)
        )
        sizes[role], cause = environment.prompt_limit(session, role, model, named or default)
        if cause and named:
            raise LabError(f"{option} {named} does not fit {model.name}: {cause}. Give {sizes[role]} or less.")
        if cause:
            limits.append(f"{option} lowered from {default:,} to {sizes[role]:,}: {cause}.")
    return sizes, limits


def _seconds_left(folder: Path, manifest: Manifest, names: list[str]) -> dict[str, float]:
    trials, _ = store.read_trials(folder)
    done = {name: sum(trial.duration_s for trial in trials.values() if trial.notebook == name) for name in names}
    return {name: max(plan.NOTEBOOK_START_S, (manifest.plan[name].seconds or 0) - done[name]) for name in names}


def _print_plan(folder: Path, manifest: Manifest, left: dict[str, float]) -> None:
    facts = [f"{name}: {value}" for name, value in wording.facts(manifest).items()]
    print("", *facts, *(f"\nNOTE: {notice}" for notice in wording.model_notices(manifest)), sep="\n")
    print(f"\nPlan: about {duration(sum(left.values()) + plan.REPORT_S)}, saved in {_shown(folder)}")
    for name in left:
        step = manifest.plan[name]
        estimate = "not estimated" if step.seconds is None else duration(left[name])
        parameters = ", ".join(f"{key}={value}" for key, value in step.parameters.items())
        print(f"  {name:<20}{estimate:>9}  {parameters}")
    print(*manifest.cuts, sep="\n", flush=True)


def _run_notebooks(
    folder: Path,
    manifest: Manifest,
    session: Session,
    links: dict[Role, Link],
    access: Access,
    files: dict[str, Path],
    left: dict[str, float],
) -> list[LabError]:
    """Returns the failures. A cut prompt, a dead server or a full disk stops the rest."""
    failures: list[LabError] = []
    for name in list(left):
        started, estimate = time.time(), left.pop(name)
        parameters = manifest.plan[name].parameters | _own_data(access).get(name, {})
        try:
            session.keep_only(plan.role_of(name))
            _run_notebook(folder, parameters, links, files[name], started + estimate, sum(left.values()))
        except LabError as error:
            failures.append(error)
            print(f"{name} failed.", flush=True)
            if isinstance(error, DiskFull):
                break
            _mark(folder, name, _scrubber(links)(str(error)))
            if isinstance(error, Truncated | ServerGone):
                break
        else:
            _mark(folder, name)
            print(f"{name} finished in {duration(time.time() - started)}.", flush=True)
    return failures


def _own_data(access: Access) -> dict[str, dict[str, Any]]:
    """By notebook, the parameters that the plan does not keep, and the executed notebook neither."""
    traces = access.traces and str(access.traces.absolute())
    logs = [str(log.absolute()) for log in access.logs]
    return {
        plan.AGENTS: {"recordings": str(paths.recordings())},
        plan.TRACES: {"traces": traces, "logs": logs, "download": access.download},
    }


def _run_notebook(
    folder: Path, parameters: dict[str, Any], links: dict[Role, Link], file: Path, due: float, later_s: float
) -> None:
    with tempfile.NamedTemporaryFile() as activity:

        def line() -> str:
            request_due, _, doing = Path(activity.name).read_text().partition(" ")
            here = max(due, float(request_due or 0)) - time.time()
            left = f"about {duration(here + later_s)} left" if here > 0 else "longer than planned"
            return f"[{left}] {file.stem}: {doing or 'starting'}"

        handover = Handover(links, file.stem, activity.name)
        os.environ[HANDOVER] = msgspec.json.encode(handover).decode()
        try:
            with ticking(line, in_place=sys.stdout.isatty()):
                notebooks.execute(file, folder, parameters, _scrubber(links))
        finally:
            del os.environ[HANDOVER]


def _scrubber(links: dict[Role, Link]) -> Callable[[str], str]:
    return lambda text: scrub(text, *(link.endpoint.hostname for link in links.values()))


def _mark(folder: Path, name: str, error: str = "") -> None:
    findings = store.read_findings(folder).get(name)
    if not isinstance(findings, Findings):
        findings = Findings(title=name, state="failed")
    findings.state, findings.error = "failed" if error else "finished", error
    store.write_findings(folder, name, findings)


def _finish(folder: Path, copy_to_reports: bool) -> None:
    from labutils import report, tidy
    from labutils.results import read_run

    run = read_run(folder)
    store.write_json(folder / "claims.json", list(run.outcomes.values()))
    store.write(folder / "tables" / "samples.csv", tidy.csv(run.requests))
    store.write(folder / "tables" / "trials.csv", tidy.csv(run.trials))
    pdf, target = report.study_pdf(run), folder / "report.pdf"
    store.write(target, pdf)
    if copy_to_reports:
        store.write(target := paths.workspace() / "reports" / f"{run.name}.pdf", pdf)
    print()
    for row in report.headlines(run):
        print("{id:<14}{verdict:<16}published {published}; here {measured}".format(**row))
    print(*run.warnings, f"Report: {_shown(target)}", sep="\n")
