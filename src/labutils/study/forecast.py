"""Prices a plan in seconds and tokens: from each notebook's dry run, and from the trials already on disk."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from statistics import median
from typing import Any

from labutils.runs import disturbance, run_folder
from labutils.runs.records import Manifest, Role
from labutils.servers.connection import Connection
from labutils.study import plan
from labutils.study.dry_run import DryRun, Experiment, dry_run

PROBES_SHARE = 1.03  # the drift probes come on top of the trials

Parameters = dict[str, Any]
Plan = dict[str, Parameters]  # by notebook


class Forecast:
    def __init__(
        self,
        folder: Path,
        manifest: Manifest,
        connections: Mapping[Role, Connection],
        files: Mapping[str, Path],
        own_data: Mapping[str, Parameters],
    ) -> None:
        self._folder, self._manifest, self._connections = folder, manifest, connections
        self._files, self._own_data = files, own_data
        self._dry_runs: dict[tuple[str, str], DryRun] = {}
        self.read_trials()

    def read_trials(self) -> None:
        attempts, _ = run_folder.read_trials(self._folder)
        self._durations: dict[str, list[float]] = defaultdict(list)  # by group
        for key, trial in disturbance.best_attempts(attempts, self._manifest).items():
            self._durations[key.rpartition("-")[0]].append(trial.duration_s)

    def dry_run(self, notebook: str, parameters: Parameters) -> DryRun:
        counts = [count.parameter for count in plan.counts(notebook, self._manifest)]
        sizes = {name: value for name, value in parameters.items() if name not in counts}
        key = notebook, repr(sizes)
        if key not in self._dry_runs:
            given = sizes | self._own_data.get(notebook, {})
            self._dry_runs[key] = dry_run(self._files[notebook], given, counts, self._manifest, self._connections)
        return self._dry_runs[key]

    def trials_on_disk(self, experiment: Experiment) -> int:
        return len(self._durations[experiment.group_id])

    def seconds(self, planned: Plan) -> float:
        """Return the time of the missing trials. An experiment that has run is priced by what it took."""
        return PROBES_SHARE * sum(
            missing * median(self._durations[experiment.group_id] or [experiment.seconds])
            for experiment, missing in self._missing(planned)
        )

    def most_tokens(self, notebooks: list[str], roles: set[Role]) -> tuple[int, int]:
        """Return the prompt tokens still to be sent to these endpoints with every repeat, and the longest prompt."""
        manifest, full = self._manifest, {}
        for name in notebooks:
            step = manifest.plan.get(name)
            sizes = step.parameters if step else plan.size_parameters(name, manifest.sizes)
            full[name] = sizes | {count.parameter: count.target(manifest) for count in plan.counts(name, manifest)}
        tokens = sum(missing * each.tokens for each, missing in self._missing(full) if each.role in roles)
        return tokens, max(self.dry_run(name, parameters).longest for name, parameters in full.items())

    def _missing(self, planned: Plan) -> list[tuple[Experiment, int]]:
        """Return each experiment, once even if it is shared, with the number of its trials that are not on disk."""
        experiments: dict[str, Experiment] = {}
        missing: dict[str, int] = defaultdict(int)
        for notebook, parameters in planned.items():
            for experiment in self.dry_run(notebook, parameters).experiments:
                group = experiment.group_id
                experiments[group] = experiment
                missing[group] = max(missing[group], experiment.count(parameters) - self.trials_on_disk(experiment))
        return [(experiment, missing[group]) for group, experiment in experiments.items()]
