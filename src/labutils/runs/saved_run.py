"""A saved run as tables. Opening one needs no server, executes nothing from it, and changes nothing."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any

import msgspec
import pandas as pd

from labutils.analysis.claims import is_judging_notebook, published
from labutils.analysis.verdicts import Outcome, not_measured
from labutils.common import paths
from labutils.common.errors import LabError
from labutils.runs import disturbance, findings_files, run_folder
from labutils.runs.conditions import Conditions
from labutils.runs.description import PROVISIONAL, run_facts
from labutils.runs.records import Findings, Manifest, TrialRecord
from labutils.runs.samples import DRIFT_PROBE, SAMPLE_COLUMNS, counted_requests, format_parameters, samples_table

PASSED_OVER = "One run cannot be opened, so the next newest is shown."
_NOT_RUN = "It has not run, or its findings file is gone."
_GO_ON = "To measure it, continue the run with labutils study --run."


@dataclass(repr=False, kw_only=True)
class SavedRun:
    name: str
    folder: Traversable
    manifest: Manifest
    findings: dict[str, Findings]  # of the notebooks that can be reported
    missing: dict[str, str]  # the others, and why
    pending: list[str]  # those of the others that a provisional run has not come to
    records: list[TrialRecord]  # the trials that notebooks have used, now or with earlier parameters
    statuses: dict[str, str]  # the `trial_status` of each, by key
    constants: dict[str, dict[str, Any]]  # the numbers that each took from its notebook, by key
    left_out_records: list[TrialRecord]  # disturbed attempts, which count for nothing
    warnings: list[str]

    def __repr__(self) -> str:
        facts = [f"{name}: {value}" for name, value in run_facts(self.manifest).items()]
        return "\n".join([f"Run {self.name}, {len(self.records)} trials", *facts, *self.problems])

    @property
    def problems(self) -> list[str]:
        lines = [f"{name} is missing. {why}" for name, why in self.missing.items() if name not in self.pending]
        for name, error in self.manifest.failed_passes.items():
            lines.append(f"The last pass of {name} failed, so its earlier findings are shown. {error}")
        if self.manifest.provisional:
            to_come = f" Not run yet: {', '.join(self.pending)}." if self.pending else ""
            lines.insert(0, PROVISIONAL + to_come)
        return lines + self.warnings

    @property
    def progress_notices(self) -> list[str]:
        """What the study left out, for lack of time or because it was disturbed."""
        manifest = self.manifest
        shortfall = [manifest.shortfall] if manifest.shortfall and not manifest.provisional else []
        return shortfall + disturbance.left_out_notice(self.left_out_records, manifest)

    @cached_property
    def requests(self) -> pd.DataFrame:
        """One row for each request, warm-ups and those that were sent again included."""
        table = samples_table(self.records, self.manifest)
        parameters = {
            trial.key: format_parameters(trial.parameters | self.constants[trial.key]) for trial in self.records
        }
        return table.assign(parameters=table.trial.map(parameters), trial_status=table.trial.map(self.statuses))

    @cached_property
    def samples(self) -> pd.DataFrame:
        """One row for each measured request."""
        return counted_requests(self.requests)

    @cached_property
    def trials(self) -> pd.DataFrame:
        """One row for each trial, with the conditions that it ran under."""
        table = self._conditions(self.records)
        return table.assign(trial_status=table.trial.map(self.statuses))

    @cached_property
    def left_out(self) -> pd.DataFrame:
        """The same for the disturbed attempts that no result uses, with the `reason`."""
        reasons = ["; ".join(disturbance.causes(trial, self.manifest)) for trial in self.left_out_records]
        return self._conditions(self.left_out_records).assign(reason=reasons)

    def _conditions(self, records: list[TrialRecord]) -> pd.DataFrame:
        names = ["notebook", "experiment", "repeat", "context", "started", "duration_s"]
        rows = [
            {"trial": trial.key, **{name: getattr(trial, name) for name in names}}
            | msgspec.structs.asdict(trial.conditions)
            | {"unwatched": ", ".join(trial.conditions.unwatched)}
            | {"disturbed": bool(disturbance.causes(trial, self.manifest))}
            for trial in records
        ]
        return pd.DataFrame(rows, columns=["trial", *names, *Conditions.__struct_fields__, "disturbed"])

    @cached_property
    def outcomes(self) -> dict[str, Outcome]:
        """Every published claim, with the verdict of the shipped notebook that it belongs to, or why it has none."""
        judged = {notebook: self.outcomes_of(notebook) for notebook in self.findings}
        outcomes = {}
        for claim_id, claim in published().claims.items():
            outcome = judged.get(claim.notebook, {}).get(claim_id)
            outcomes[claim_id] = outcome or not_measured(claim_id, self._why_not_judged(claim.notebook))
        return outcomes

    def outcomes_of(self, notebook: str) -> dict[str, Outcome]:
        """Return one notebook's verdicts, with a note on any disturbed trials behind them."""
        findings = self.findings[notebook]
        keys = set(findings.trial_keys)
        disturbed = disturbance.disturbed_warnings(
            [trial for trial in self.records if trial.key in keys], self.manifest
        )
        outcomes = dict(findings.claims)
        for claim_id, outcome in outcomes.items():
            if self.manifest.format == 1:
                outcome = _with_what_it_needs(outcome)
            if outcome.evidence == "live":
                outcome = msgspec.structs.replace(outcome, notes=outcome.notes + disturbed)
            outcomes[claim_id] = outcome
        return outcomes

    @property
    def headlines(self) -> list[Outcome]:
        """The outcomes of the articles' four main claims."""
        return [self.outcomes[name] for name, claim in published().claims.items() if claim.headline]

    def _why_not_judged(self, notebook: str) -> str:
        if notebook in self.pending:
            return f"The study has not come to {notebook} yet."
        if notebook in self.missing:
            return f"{notebook} is missing. {self.missing[notebook]}"
        return f"Not part of this run. To measure it: labutils study --only {notebook[3:]}"

    @cached_property
    def claims(self) -> pd.DataFrame:
        """One row for each claim, as in claims.json."""
        return pd.DataFrame(map(msgspec.structs.asdict, self.outcomes.values()))

    def experiment(self, name: str) -> pd.DataFrame:
        """Return the samples of one experiment, without the columns that only others use."""
        samples = self.samples[self.samples.experiment == name]
        if samples.empty:
            raise LabError(
                f"{self.name} has no experiment {name}. It has: {', '.join(self.samples.experiment.unique())}."
            )
        used = [column for column in samples if column in SAMPLE_COLUMNS or samples[column].notna().any()]
        return samples[used].reset_index(drop=True)


def _with_what_it_needs(outcome: Outcome) -> Outcome:
    """Format 1 says only in a sentence why a claim was not measured."""
    claim = published().claims.get(outcome.id)
    if outcome.estimate or not claim or "time for it" in " ".join(outcome.notes):
        return outcome
    return msgspec.structs.replace(outcome, needs=claim.needs)


def read_run(path: str | Path) -> SavedRun:
    path = paths.resolve(path)
    folder = run_folder.locate(path)
    manifest = run_folder.read_manifest(folder)
    attempts, damage = run_folder.read_trials(folder)
    begun = {trial.notebook for trial in attempts.values()}
    found, ignored = findings_files.read_all(folder, known={*manifest.plan, *begun})

    whole, missing = {}, {}
    for notebook in sorted({*manifest.plan, *found, *begun}):
        findings = found.get(notebook)
        if findings is None:
            cause = f"findings/{notebook}.json is damaged." if notebook in found else _NOT_RUN
            missing[notebook] = f"{cause} {_GO_ON}"
        elif lost := sum(key not in attempts for key in findings.trial_keys):
            # A median of the rest would be a different number.
            gone = f"{lost} of its {len(findings.trial_keys)} trials are gone from {run_folder.TRIALS} or damaged."
            missing[notebook] = f"{gone} {_GO_ON}"
        else:
            whole[notebook] = findings
            if not findings.reportable:
                missing[notebook] = findings.error or f"It stopped part-way. {_GO_ON}"

    statuses, constants = _trials_used(whole, attempts, manifest)
    records = [attempts[key] for key in statuses]
    if any(trial.role not in manifest.endpoints for trial in records):
        raise LabError(f"{path} has trials of a model that its {run_folder.MANIFEST} does not describe.")
    present = [trial for trial in records if statuses[trial.key] != "earlier"]
    probes = [
        trial for trial in disturbance.best_attempts(attempts, manifest).values() if trial.experiment == DRIFT_PROBE
    ]
    return SavedRun(
        name=Path(os.path.abspath(path)).name.removesuffix(".zip"),  # noqa: PTH100  it keeps the name of a link
        folder=folder,
        manifest=manifest,
        findings={notebook: findings for notebook, findings in whole.items() if findings.reportable},
        missing=missing,
        pending=[name for name in missing if manifest.provisional and name not in found and name not in begun],
        records=records,
        statuses=statuses,
        constants=constants,
        left_out_records=_left_out(attempts, statuses, manifest),
        warnings=damage + ignored + disturbance.warnings(present, manifest) + disturbance.drift_warnings(probes),
    )


def _trials_used(
    findings: Mapping[str, Findings], attempts: Mapping[str, TrialRecord], manifest: Manifest
) -> tuple[dict[str, str], dict[str, dict[str, Any]]]:
    """Return the status and the constants of each trial, by key. Notebooks can share one."""
    statuses: dict[str, str] = {}
    constants: dict[str, dict[str, Any]] = {}
    for notebook, own in findings.items():
        for group in own.groups.values():
            for key in group.keys:
                shipped = is_judging_notebook(notebook) or statuses.get(key) == "shipped"
                statuses[key], constants[key] = "shipped" if shipped else "own", group.constants
    for own in findings.values():
        for group in own.earlier_groups.values():
            for key in group.keys:
                if key in attempts and key not in statuses and not disturbance.causes(attempts[key], manifest):
                    statuses[key], constants[key] = "earlier", group.constants
    return statuses, constants


def _left_out(attempts: Mapping[str, TrialRecord], used: Mapping[str, str], manifest: Manifest) -> list[TrialRecord]:
    unused = [trial for key, trial in attempts.items() if key not in used and trial.role in manifest.endpoints]
    return [trial for trial in unused if trial.experiment != DRIFT_PROBE and disturbance.causes(trial, manifest)]


def load_run(path: str | Path | None = None) -> SavedRun:
    """Open a run folder or a zip of one; by default the newest that can be read. Anything wrong is printed."""
    run = read_run(path) if path else _newest_readable()
    for problem in run.problems:
        print(f"{run.name}: {problem}")
    return run


def _newest_readable() -> SavedRun:
    *own, reference = list_runs()
    for path in own:
        try:
            return read_run(path)
        except LabError as error:
            print(PASSED_OVER, error)
    return read_run(reference)


def list_runs() -> list[Path]:
    """Return the user's runs, newest first, then the reference run."""
    folder = paths.runs()
    measured = [file for file in folder.glob(f"*/{run_folder.TRIALS}") if file.with_name(run_folder.MANIFEST).exists()]
    newest_first = sorted([*measured, *folder.glob("*.zip")], key=lambda file: -file.stat().st_mtime)
    return [
        *(file if file.suffix == ".zip" else file.parent for file in newest_first),
        paths.reference_run(),
    ]
