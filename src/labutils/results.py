"""A saved run as tables. It needs no server and executes nothing from the run."""

from dataclasses import dataclass
from functools import cached_property
from importlib.resources.abc import Traversable
from pathlib import Path

import msgspec
import pandas as pd

from labutils import disturbance, paths, store, tables, tidy, wording
from labutils.claims import Outcome, not_measured, published
from labutils.errors import LabError
from labutils.schema import Findings, Manifest, TrialRecord
from labutils.watch import Conditions


@dataclass(repr=False)
class SavedRun:
    name: str
    folder: Traversable
    manifest: Manifest
    findings: dict[str, Findings]  # of the notebooks that can be reported
    missing: dict[str, str]  # the others, and why
    records: list[TrialRecord]  # the trials that the notebooks last used
    warnings: list[str]
    left_out_records: list[TrialRecord]  # disturbed attempts, which count for nothing
    pending: list[str]  # notebooks that a provisional run has not come to

    def __repr__(self) -> str:
        facts = [f"{name}: {value}" for name, value in wording.facts(self.manifest).items()]
        return "\n".join([f"Run {self.name}, {len(self.records)} trials", *facts, *self.problems])

    @property
    def problems(self) -> list[str]:
        lines = [f"{name} is missing. {why}" for name, why in self.missing.items() if name not in self.pending]
        for name, error in self.manifest.failed_passes.items():
            lines.append(f"The last pass of {name} failed, so its earlier findings are shown. {error}")
        if self.manifest.provisional:
            to_come = f" Not run yet: {', '.join(self.pending)}." if self.pending else ""
            lines.insert(0, wording.PROVISIONAL + to_come)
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
        return tidy.samples(self.records, self.manifest)

    @cached_property
    def samples(self) -> pd.DataFrame:
        """One row for each measured request."""
        return tables.counted(self.requests)

    @cached_property
    def trials(self) -> pd.DataFrame:
        """One row for each trial, with the conditions that it ran under."""
        return self._conditions(self.records)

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
        """Every published claim, with its verdict or the reason why it has none."""
        judged = {}
        for findings in self.findings.values():
            keys = {key for group in findings.groups.values() for key in group.keys}
            trials = [trial for trial in self.records if trial.key in keys]
            disturbed = [line for line in disturbance.warnings(trials, self.manifest) if line.startswith("Disturbed")]
            for claim_id, outcome in findings.claims.items():
                notes = outcome.notes + (disturbed if outcome.evidence == "live" else [])
                judged[claim_id] = msgspec.structs.replace(outcome, notes=notes)
        outcomes = {}
        for claim_id, claim in published().claims.items():
            if claim.notebook in self.pending:
                why = f"The study has not come to {claim.notebook} yet."
            elif claim.notebook in self.missing:
                why = f"{claim.notebook} is missing. {self.missing[claim.notebook]}"
            else:
                why = f"Not part of this run. To measure it: labutils study --only {claim.notebook[3:]}"
            outcomes[claim_id] = judged.get(claim_id) or not_measured(claim_id, why)
        return outcomes

    @cached_property
    def claims(self) -> pd.DataFrame:
        """One row for each claim, as in claims.json."""
        return pd.DataFrame(map(msgspec.structs.asdict, self.outcomes.values()))

    def experiment(self, name: str) -> pd.DataFrame:
        """The samples of one experiment, without the columns that only others use."""
        samples = self.samples[self.samples.experiment == name]
        if samples.empty:
            raise LabError(
                f"{self.name} has no experiment {name}. It has: {', '.join(self.samples.experiment.unique())}."
            )
        used = [column for column in samples if column in tidy.COLUMNS or samples[column].notna().any()]
        return samples[used].reset_index(drop=True)


def read_run(path: str | Path) -> SavedRun:
    path = Path(path).expanduser()
    folder = store.locate(path)
    manifest = store.read_manifest(folder)
    trials, damage = store.read_trials(folder)
    found = store.read_findings(folder)
    findings, missing = {}, {}
    records: dict[str, TrialRecord] = {}  # by key, since notebooks can share a trial
    begun = {trial.notebook for trial in trials.values()}
    go_on = "To measure it, continue the run with labutils study --run."
    for notebook in sorted({*manifest.plan, *found, *begun}):
        left = found.get(notebook, LabError("It has not run, or its findings file is gone."))
        if isinstance(left, LabError):
            missing[notebook] = f"{left} {go_on}"
            continue
        keys = [key for group in left.groups.values() for key in group.keys]
        if lost := sum(key not in trials for key in keys):
            missing[notebook] = f"{lost} of its {len(keys)} trials are gone from {store.TRIALS} or damaged. {go_on}"
            continue  # a median of the rest would be a different number
        records |= {key: trials[key] for key in keys}
        if left.state in ("finished", "by_hand"):
            findings[notebook] = left
        else:
            missing[notebook] = left.error or f"It stopped part-way. {go_on}"
    if any(trial.role not in manifest.subjects for trial in records.values()):
        raise LabError(f"{path} has trials of a model that its {store.MANIFEST} does not describe.")
    best = disturbance.best_attempts(trials, manifest).values()
    probes = [trial for trial in best if trial.experiment == tidy.PROBE]
    unused = [trial for key, trial in trials.items() if key not in records and trial.role in manifest.subjects]
    left_out = [trial for trial in unused if trial.experiment != tidy.PROBE and disturbance.causes(trial, manifest)]
    used = list(records.values())
    warnings = damage + disturbance.warnings(used, manifest) + disturbance.drift(probes)
    pending = [name for name in missing if manifest.provisional and name not in found and name not in begun]
    name = path.absolute().name.removesuffix(".zip")
    return SavedRun(name, folder, manifest, findings, missing, used, warnings, left_out, pending)


def load_run(path: str | Path | None = None) -> SavedRun:
    """Open a run folder or a zip of one; by default the newest. Anything wrong with it is printed."""
    run = read_run(path or list_runs()[0])
    for problem in run.problems:
        print(f"{run.name}: {problem}")
    return run


def list_runs() -> list[Path]:
    """The user's runs, newest first, then the reference run."""
    folder = paths.runs()
    measured = [file for file in folder.glob(f"*/{store.TRIALS}") if file.with_name(store.MANIFEST).exists()]
    newest_first = sorted([*measured, *folder.glob("*.zip")], key=lambda file: -file.stat().st_mtime)
    return [
        *(file if file.suffix == ".zip" else file.parent for file in newest_first),
        paths.bundled("data/reference"),
    ]
