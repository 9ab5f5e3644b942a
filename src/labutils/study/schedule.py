"""Decides which notebook runs next, and with how many trials, so that a study makes the best of its minutes.

The first pass gives every notebook one trial of each experiment. Later passes add repeats while there is time.
"""

import copy
from collections.abc import Iterator, Sequence
from pathlib import Path

from labutils.analysis.claims import published
from labutils.common.errors import LabError
from labutils.runs import findings_files
from labutils.runs.records import Manifest, PlanEntry, Role
from labutils.stats import MIN_FOR_INTERVAL, STAGES
from labutils.study import plan
from labutils.study.forecast import Forecast, Parameters, Plan

NOTEBOOK_START_S = 1.5  # its first cell, its opening probe and its figures
EARLY_HEADLINES_FROM_S = 90  # in a shorter first pass, nobody waits for the first headlines
STEP_DOWN = 0.7
OVERRUN_S = 30  # allowed to the smallest study before it is refused

_SIZE_NAMES = {"main": "prompt tokens", "depth": "depth in tokens"}


class Schedule:
    def __init__(
        self, folder: Path, manifest: Manifest, notebooks: Sequence[str], forecast: Forecast, adds_stages: bool
    ) -> None:
        self._folder, self._manifest, self._forecast, self._adds_stages = folder, manifest, forecast, adds_stages
        self.notebooks = list(notebooks)
        self._waiting = list(notebooks)  # for their first pass in this command
        self._early: list[str] = []  # of those, the ones that first run their headline alone
        self._dropped: set[str] = set()
        self._read_findings()

    # Before the study

    def plan_first_pass(self, budget_s: float) -> None:
        """Plan the notebooks that have no plan yet. If time is short, cut the dearest extras first, then the sizes."""
        manifest = self._manifest
        unplanned = [name for name in self.notebooks if name not in manifest.plan]
        wanted = dict(manifest.sizes)
        for name in unplanned:
            manifest.plan[name] = PlanEntry(parameters=self._least(name))
        while self._seconds(self._current()) > budget_s:
            if not self._shrink(unplanned, budget_s):
                break
        least_s = self._seconds(self._current())
        if unplanned and least_s > budget_s + OVERRUN_S:
            raise LabError(
                f"Even the smallest study needs more time on this server. Give --minutes {int(least_s / 60) + 2} "
                "or more, or pick notebooks with --only."
            )
        for role, size in wanted.items():
            if manifest.sizes[role] < size:
                cut = f"{_SIZE_NAMES[role]} from {size:,} to {manifest.sizes[role]:,}"
                manifest.cuts.append(f"Cut to fit --minutes: {cut}.")
        for name, parameters in self._allocate(budget_s, first_pass=True).items():
            if name not in self._finished:
                manifest.plan[name].parameters = parameters
        if self._seconds(self._current()) > EARLY_HEADLINES_FROM_S:
            self._put_headlines_first()

    def estimate(self, budget_s: float) -> Plan:
        """Note in the manifest how long each notebook should take, and return the parameters that it should reach."""
        reached = self._allocate(budget_s)
        so_far: Plan = {}
        for name in self.notebooks:
            before_s = self._seconds(so_far)
            so_far[name] = reached[name]
            known = not self._forecast.dry_run(name, reached[name]).failed
            self._manifest.plan[name].seconds = round(self._seconds(so_far) - before_s, 1) if known else None
        return reached

    # During the study

    def next_pass(self, seconds_left: float) -> tuple[str, Parameters] | None:
        if self._early:
            return self._early[0], self._least(self._early[0])
        if self._waiting:
            return self._waiting[0], self._with_trials_on_disk(self._current())[self._waiting[0]]
        current = self._current()
        granted = self._allocate(seconds_left)
        growing = [name for name in granted if granted[name] != current[name]]
        headlines = [name for name in growing if self._is_headline(name)]
        return next(((name, granted[name]) for name in [*headlines, *growing]), None)

    def first_pass_seconds(self) -> float:
        """Return the time that the rest of the first pass should take."""
        return self._seconds(self._current())

    def seconds(self, seconds_left: float) -> float:
        """Return the time that all that is left should take."""
        return self._seconds(self._allocate(seconds_left))

    def has_findings(self, name: str) -> bool:
        return name in self._finished

    def finished(self, name: str, parameters: Parameters) -> None:
        if name in self._early:
            self._early.remove(name)
        else:
            self._manifest.plan[name].parameters = parameters
            if name in self._waiting:
                self._waiting.remove(name)
        self._forecast.read_trials()
        self._read_findings()

    def drop(self, name: str) -> None:
        self._dropped.add(name)
        self._early = [other for other in self._early if other != name]
        self._waiting = [other for other in self._waiting if other != name]

    def step_down(self, name: str) -> tuple[int, int] | None:
        """Lower the size of this notebook's model, for all that have no findings. Return the old and new size."""
        role = plan.role_of(name)
        old_size = size = self._manifest.sizes[role]

        def longest(model_size: int) -> int:
            return max(plan.size_parameters(name, {role: model_size}).values(), default=0)

        while longest(size) >= longest(old_size):  # some notebooks use only a part of their model's size
            if size <= plan.LEAST_SIZES[role]:
                return None
            size = max(plan.LEAST_SIZES[role], int(size * STEP_DOWN))
        self._resize([other for other in self._waiting if other not in self._finished], role, size)
        return old_size, size

    def shortfall(self) -> str:
        """Return a sentence about the trials that there was no time for, or nothing."""
        lacking, others = [], set()
        for name, given in self._current().items():
            for count in self._counts(name, given):
                done, target = given[count.parameter], count.target(self._manifest)
                if done < target and count.kind == "headline":
                    lacking.append(f"the headline of {name} has {done} of its {target} trials")
                elif done < target:
                    others.add(name[:2])
        if others:
            lacking.append(f"sweeps or side experiments have fewer trials in notebooks {', '.join(sorted(others))}")
        if not lacking:
            return ""
        return f"Time ran out: {'; '.join(lacking)}. To add them, continue the run with --minutes."

    # What is known

    def _read_findings(self) -> None:
        found = {name: findings_files.read_one(self._folder, name) for name in self.notebooks}
        self._finished = {name: each for name, each in found.items() if each and each.state == "finished"}

    def _current(self) -> Plan:
        live = [name for name in self.notebooks if name not in self._dropped]
        return {name: dict(self._manifest.plan[name].parameters) for name in live}

    def _least(self, name: str) -> Parameters:
        """Return the notebook's parameters with only the trials that it cannot do without."""
        step = self._manifest.plan.get(name)
        sizes = step.parameters if step else plan.size_parameters(name, self._manifest.sizes)
        return sizes | {count.parameter: count.least for count in plan.counts(name, self._manifest)}

    def _counts(self, name: str, parameters: Parameters) -> list[plan.Count]:
        """Return the counts that make a difference. On some servers a notebook skips an experiment."""
        found = self._forecast.dry_run(name, parameters)
        used = {experiment.counted_by for experiment in found.experiments}
        return [count for count in plan.counts(name, self._manifest) if found.failed or count.parameter in used]

    def _is_headline(self, name: str) -> bool:
        return any(count.kind == "headline" for count in plan.counts(name, self._manifest))

    def _seconds(self, planned: Plan) -> float:
        """Return the time to get there from here: the missing trials, and a start for each pass."""
        seconds = self._forecast.seconds(planned)
        for name, parameters in planned.items():
            grows = parameters != self._manifest.plan[name].parameters
            passes = [name in self._early, name in self._waiting, grows].count(True)
            endpoint = self._manifest.endpoints[plan.role_of(name)]
            seconds += passes * (NOTEBOOK_START_S + endpoint.calibration.load_s)
        return seconds

    # Sharing out the time

    def _with_trials_on_disk(self, planned: Plan) -> Plan:
        """Raise each count to the trials that are there already: another notebook's, or an interrupted pass's."""
        for name, parameters in planned.items():
            for experiment in self._forecast.dry_run(name, parameters).experiments:
                if experiment.counted_by:
                    on_disk = self._forecast.trials_on_disk(experiment)
                    parameters[experiment.counted_by] = max(parameters[experiment.counted_by], on_disk)
        return planned

    def _allocate(self, seconds: float, first_pass: bool = False) -> Plan:
        """Grant each wish, in order, for which there is time."""
        granted = self._with_trials_on_disk(self._current())
        for name, parameter, count in self._wishes(granted, first_pass):
            if count > granted[name][parameter]:
                with_it = copy.deepcopy(granted)
                with_it[name][parameter] = count
                if self._seconds(with_it) <= seconds:
                    granted = with_it
        return granted

    def _wishes(self, planned: Plan, first_pass: bool) -> Iterator[tuple[str, str, int]]:
        """Yield a notebook, one of its counts and a value for it, the most valuable first."""
        counts = [(name, count) for name in planned for count in self._counts(name, planned[name])]

        def seconds_with_one(choice: tuple[str, plan.Count]) -> float:
            name, count = choice
            experiments = self._forecast.dry_run(name, planned[name]).experiments
            return sum(experiment.seconds for experiment in experiments if experiment.counted_by == count.parameter)

        for name, count in sorted(counts, key=seconds_with_one):
            yield name, count.parameter, 1
        if first_pass:
            return
        for kind in ("headline", "side", "sweep"):
            own = [(name, count) for name, count in counts if count.kind == kind]
            for repeats in range(2, max((count.target(self._manifest) for _, count in own), default=0) + 1):
                for name, count in own:
                    yield name, count.parameter, min(repeats, count.target(self._manifest))
            for name, count in own:
                if stage := self._next_stage(name, count.parameter):
                    yield name, count.parameter, stage

    def _next_stage(self, name: str, parameter: str) -> int | None:
        """Return the next fixed number of trials, if a verdict that they count towards is still open."""
        done = self._manifest.plan[name].parameters[parameter]
        if not self._adds_stages or done < MIN_FOR_INTERVAL or name not in self._finished:
            return None
        claims = published().claims
        outcomes = self._finished[name].claims.values()
        if not any(outcome.undecided and claims[outcome.id].counted_by == parameter for outcome in outcomes):
            return None
        return next_stage(done)

    def _put_headlines_first(self) -> None:
        self._early = [name for name in self._waiting if self._is_headline(name) and name not in self._finished]
        if plan.DEEP in self._waiting:
            self._waiting.remove(plan.DEEP)
            self._waiting.insert(0, plan.DEEP)

    def _shrink(self, names: list[str], budget_s: float) -> bool:
        """Lower the size of the model whose notebooks cost most. Return False if none can go lower."""
        sizes, current = self._manifest.sizes, self._current()
        costs = {
            role: self._seconds({name: current[name] for name in names if plan.role_of(name) == role})
            for role in sizes
            if sizes[role] > plan.LEAST_SIZES[role]
        }
        if not any(costs.values()):
            return False
        role = max(costs, key=costs.__getitem__)
        allowed_s = max(costs[role] - (self._seconds(current) - budget_s), budget_s / 4, 0)
        # Time grows at most with the square of the size, so this never cuts too far.
        factor = min(0.9, max(0.3, (allowed_s / costs[role]) ** 0.5))
        self._resize(names, role, max(plan.LEAST_SIZES[role], int(sizes[role] * factor)))
        return True

    def _resize(self, names: Sequence[str], role: Role, size: int) -> None:
        self._manifest.sizes[role] = size
        for name in names:
            self._manifest.plan[name].parameters |= plan.size_parameters(name, self._manifest.sizes)


def next_stage(done: int) -> int | None:
    """Return the next fixed number of trials, if there is one.

    It adds at least half again, since a look after only a few more trials would cost more than it can show.
    """
    return next((stage for stage in STAGES if stage >= 1.5 * done), None)
