"""What a notebook holds: `measure` gives trials, from disk or from the server."""

import atexit
import hashlib
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import pandas as pd

from labutils import disturbance, environment, machine, memory, paths, store, tables, tidy, whatif, wording
from labutils.calibration import expected_seconds
from labutils.cost import CostModel
from labutils.errors import LabError
from labutils.fingerprint import fingerprint
from labutils.links import Link, handed_over, other_links
from labutils.models import DEFAULT_MODELS
from labutils.notes import Notes
from labutils.progress import duration, ticking
from labutils.rig import Rig
from labutils.schema import Findings, Group, Manifest, Role, Settings, Subject, TrialRecord
from labutils.session import Access, Session, open_session
from labutils.trial_log import Task, TrialLog

_kernel_lifetime = ExitStack()
atexit.register(_kernel_lifetime.close)


def open_run(
    name: str,
    title: str,
    run_dir: str | Path | None = None,
    *,
    longest: int = 1024,
    role: Role = "main",
    host: str | None = None,
    model: str | None = None,
    also: Sequence[str] = (),
) -> "Run":
    """Start a notebook. `longest` is its longest prompt in tokens, and `role` picks the study's model.

    By hand, with no `run_dir`, today's notebooks share one folder for each server and model.
    """
    _kernel_lifetime.close()  # running the cell again must not leave a second server
    return Run(name, title, run_dir, longest, role, Access(host, also=also), model)


class Run(Notes):
    def __init__(
        self,
        name: str,
        title: str,
        run_dir: str | Path | None,
        longest: int,
        role: Role,
        access: Access,
        model: str | None,
    ) -> None:
        self._handover = handover = handed_over()
        self._longest, self._role, self._access, self._named_model = longest, role, access, model
        self._activity, self._due = "", 0.0
        self._links = dict(handover.links) if handover else {}
        self._rigs: dict[Role, Rig] = {}
        self.folder = Path(run_dir).expanduser() if run_dir else self._todays_folder()
        with nullcontext() if handover else store.locked(self.folder):
            known = (self.folder / store.MANIFEST).exists() and role in store.read_manifest(self.folder).subjects
            if not handover and (not known or access.host or model or not run_dir):
                self._connect_by_hand()
            self._log = TrialLog(self.folder)
            findings = Findings(title=title, state="unfinished" if handover else "by_hand")
            draft = bool(handover and handover.draft)
            super().__init__(self.folder, handover.notebook if handover else name, findings, role, draft)
        if not handover:
            print(f"Run folder: {self.folder}", *wording.model_notices(self.manifest), sep="\n")

    @cached_property
    def _session(self) -> Session:
        return _kernel_lifetime.enter_context(open_session(self._access, saves_memory=True))

    def _todays_folder(self) -> Path:
        client = self._session.client
        installed = [client.model_info(default.name) for default in DEFAULT_MODELS.values()]
        choice = repr((self._access.host, self._named_model, client.server, installed))
        return paths.runs() / f"{date.today()}-by-hand-{hashlib.sha256(choice.encode()).hexdigest()[:6]}"

    def _connect_by_hand(self) -> None:
        """What a study does for its notebooks. Called only when needed, so a finished run replays with no server."""
        session, role = self._session, self._role
        manifest = environment.manifest_for(self.folder, session, Settings())
        model = environment.choose_model(self.folder, manifest, session, role, self._named_model, download=False)
        link = Link.to(session, role, model)
        if warning := memory.check_named_size(model, link.room, self._longest, deep=role == "depth"):
            print(warning)
        if role == "main":
            environment.note_meter(manifest, link)
        self._adopt(manifest, {role: link})

    def _adopt(self, manifest: Manifest, links: dict[Role, Link]) -> None:
        if not self._handover and any(link.paid for link in links.values()):
            raise LabError("This endpoint may charge for tokens. Use `labutils study`, which asks first.")
        self._links |= links
        for role, link in links.items():
            if role not in manifest.subjects:
                with self._machine_to_ourselves(link):
                    environment.add_subject(manifest, role, link, self._longest)
                store.write_json(self.folder / store.MANIFEST, manifest)

    def endpoints(self) -> dict[Role, Subject]:
        """The run's own model, Ollama's other API, and whatever was listed with --also. `measure` takes any."""
        with nullcontext() if self._handover else store.locked(self.folder):
            if not self._handover and (self._links or self._access.also):
                main = self._link("main")
                self._adopt(self.manifest, other_links(main, self._access, _kernel_lifetime))
            self._adopt(self.manifest, self._links)
        return {role: subject for role, subject in self.manifest.subjects.items() if role != "depth"}

    def lengthen(self, tokens: int) -> int:
        """Raise `longest` before measuring, as far as the model's context allows. Return the new value."""
        context = self.model.context
        self._longest = max(self._longest, min(tokens, memory.largest_prompt(context) if context else tokens))
        self._rigs.clear()
        return self._longest

    def cost_model(self) -> CostModel:
        """The caller's wait on this notebook's model: fitted to the run's trials, or with too few, its calibration."""
        best = disturbance.best_attempts(self._log.attempts, self.manifest).values()
        trials = [trial for trial in best if trial.role == self._role]
        try:
            return whatif.fit_waiting(tables.counted(tidy.samples(trials, self.manifest)), self.model.name)
        except LabError:
            assert self.calibration.cost is not None
            return self.calibration.cost

    def measure(
        self, function: Callable[..., None], repeats: int, endpoint: Role | None = None, **parameters: Any
    ) -> pd.DataFrame:
        """The samples of `repeats` trials of `function(trial, **parameters)`, measuring only the missing ones."""
        return self._samples(self.name, function, repeats, endpoint or self._role, parameters)

    def measure_shared(self, function: Callable[..., None], repeats: int, **parameters: Any) -> pd.DataFrame:
        """As `measure`, but notebooks that define the very same trial share its samples."""
        return self._samples("", function, repeats, self._role, parameters)

    def _samples(
        self, owner: str, function: Callable[..., None], repeats: int, role: Role, parameters: dict[str, Any]
    ) -> pd.DataFrame:
        parameters, source = tidy.plain(parameters), fingerprint(function)
        context = memory.context_for(self._longest, self.manifest.subjects[role].model)
        call = msgspec.json.encode([owner, function.__name__, source, role, context, parameters], order="sorted")
        group_id = hashlib.sha256(call).hexdigest()[:16]
        tasks = [
            Task(f"{group_id}-{repeat}", self.name, role, function, repeat, parameters) for repeat in range(repeats)
        ]
        trials = self._trials(group_id, source, function.__name__, tasks)
        return tables.counted(tidy.samples(trials, self.manifest))

    def _trials(self, group_id: str, source: str, experiment: str, tasks: list[Task]) -> list[TrialRecord]:
        groups = self._findings.groups
        for stale in [key for key, old in groups.items() if old.experiment == experiment and old.source != source]:
            del groups[stale]
        group = groups[group_id] = Group(experiment=experiment, source=source)

        def line() -> str:
            left = f", about {duration(self._due - time.time())} left" if self._due > time.time() else ""
            return f"Trial {min(len(group.keys) + 1, len(tasks))} of {len(tasks)}: {self._activity}{left}"

        on_disk = set(self._log.attempts)
        trials = []
        with nullcontext() if self._handover else self._by_hand(line):
            for task in tasks:
                trials.append(self._trial(task))
                group.keys.append(trials[-1].key)
                self._save()
        measured = sum(trial.key not in on_disk for trial in trials)
        print(f"{experiment}: {measured} trials measured, {len(trials) - measured} read from disk.")
        if self.manifest.format > 1:  # the findings of format 1 were made with every trial, and a replay must agree
            trials = disturbance.without_disturbed(trials, self.manifest)
            group.keys = [trial.key for trial in trials]
            self._save()
        if len(trials) < len(tasks):
            print(f"Only {len(trials)} of them count, because others were disturbed.")
        for warning in disturbance.warnings(trials, self.manifest):
            print(warning)
        self._evidence += trials
        return trials

    def _trial(self, task: Task) -> TrialRecord:
        saved = self._log.best(task.key, self.manifest)
        if saved and not (task.role in self._links and disturbance.causes(saved, self.manifest)):
            return saved
        link, rig = self._link(task.role), self._rig(task.role)
        spare_until = self._handover.spare_until if self._handover else math.inf
        with self._machine_to_ourselves(link):
            self._probe(task.role)
            trial = self._log.measure(task, rig, self.manifest, spare_until)
            self._probe(task.role)
        return trial

    def _probe(self, role: Role) -> None:
        if role == self._role:
            self._log.probe_if_due(self.name, role, self._rig(role), self.manifest, self._longest)

    @contextmanager
    def _by_hand(self, line: Callable[[], str]) -> Iterator[None]:
        with store.locked(self.folder), ticking(line, in_place=True):
            yield

    def _machine_to_ourselves(self, link: Link) -> Any:
        """A study holds this lock for its notebooks."""
        return machine.only_measurement(wait=True) if link.local and not self._handover else nullcontext()

    def _link(self, role: Role) -> Link:
        if role == self._role and role not in self._links:
            self._connect_by_hand()
        if role not in self._links:
            raise LabError(f"{role} still has trials to measure. List it again with --also.")
        return self._links[role]

    def _rig(self, role: Role) -> Rig:
        if role not in self._rigs:
            self._rigs[role] = self._link(role).rig(self._longest)
            self._rigs[role].announce = self._announce
        return self._rigs[role]

    def _announce(self, case: str, cached: int, total: int) -> None:
        self._activity = f"{case}, reading {total - cached:,} of {total:,} tokens"
        self._due = time.time() + expected_seconds(self.calibration, cached, total)
        if self._handover:
            Path(self._handover.activity_file).write_text(f"{self._due} {self._activity}")
