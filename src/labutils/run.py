"""What a notebook holds: `measure` gives trials, from disk or from the server."""

import atexit
import hashlib
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import pandas as pd

from labutils import environment, paths, prompts, store, tidy, whatif, wording
from labutils.calibration import expected_seconds
from labutils.cost import CostModel
from labutils.errors import LabError
from labutils.fingerprint import fingerprint
from labutils.links import Link, handed_over, other_links
from labutils.notes import Notes
from labutils.progress import duration, ticking
from labutils.schema import Findings, Group, Manifest, Role, Settings, Subject, TrialRecord
from labutils.session import DEFAULT_MODELS, Access, Session, open_session
from labutils.trial import Rig, Trial, context_for, with_retries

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
        self._handover = handed_over()
        self._longest, self._role, self._access, self._named_model = longest, role, access, model
        self._activity, self._due, self._probed = "", 0.0, False
        self._links = dict(self._handover.links) if self._handover else {}
        self._rigs: dict[Role, Rig] = {}
        self.folder = Path(run_dir).expanduser() if run_dir else self._todays_folder()
        with self._exclusive():
            known = (self.folder / store.MANIFEST).exists() and role in store.read_manifest(self.folder).subjects
            if not self._handover and (not known or access.host or model or not run_dir):
                self._connect_by_hand()
            self._trials, _ = store.read_trials(self.folder)
            findings = Findings(title=title, state="unfinished" if self._handover else "by_hand")
            super().__init__(self.folder, self._handover.notebook if self._handover else name, findings, role)
        if not self._handover:
            print(f"Run folder: {self.folder}", *wording.model_notices(self.manifest), sep="\n")

    @cached_property
    def _session(self) -> Session:
        return _kernel_lifetime.enter_context(open_session(self._access))

    def _todays_folder(self) -> Path:
        client = self._session.client
        installed = [client.model_info(name) for name, _ in DEFAULT_MODELS.values()]
        choice = repr((self._access.host, self._named_model, client.server, installed))
        return paths.runs() / f"{date.today()}-by-hand-{hashlib.sha256(choice.encode()).hexdigest()[:6]}"

    def _connect_by_hand(self) -> None:
        """What a study does for its notebooks. Called only when needed, so a finished run replays with no server."""
        session, role = self._session, self._role
        manifest = environment.manifest_for(self.folder, session, Settings())
        model = environment.choose_model(self.folder, manifest, session, role, self._named_model, download=False)
        limit, cause = environment.prompt_limit(session, role, model, self._longest)
        if limit < self._longest:
            raise LabError(f"Prompts of {self._longest:,} tokens do not fit: {cause}. At most {limit:,} do.")
        self._adopt(manifest, {role: Link.to(session, role, model)})

    def _adopt(self, manifest: Manifest, links: dict[Role, Link]) -> None:
        if not self._handover and any(link.paid for link in links.values()):
            raise LabError("This endpoint may charge for tokens. Use `labutils study`, which asks first.")
        self._links |= links
        for role, link in links.items():
            environment.add_subject(manifest, role, link, self._longest)
            store.write_json(self.folder / store.MANIFEST, manifest)

    def endpoints(self) -> dict[Role, Subject]:
        """The run's own model, Ollama's other API, and whatever was listed with --also. `measure` takes any."""
        with self._exclusive():
            if not self._handover and (self._links or self._access.also):
                main = self._link("main")
                self._adopt(self.manifest, other_links(main, self._access, _kernel_lifetime))
            self._adopt(self.manifest, self._links)
        return {role: subject for role, subject in self.manifest.subjects.items() if role != "depth"}

    def cost_model(self) -> CostModel:
        """The caller's wait on this notebook's model: fitted to the run's trials, or with too few, its calibration."""
        trials = [trial for trial in self._trials.values() if trial.role == self._role]
        try:
            return whatif.fit_waiting(tidy.samples(trials, self.manifest).query("not warmup"), self.model.name)
        except LabError:
            assert self.calibration.cost is not None
            return self.calibration.cost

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

    def _exclusive(self) -> Any:
        return nullcontext() if self._handover else store.locked(self.folder)

    def _announce(self, case: str, cached: int, total: int) -> None:
        self._activity = f"{case}, reading {total - cached:,} of {total:,} tokens"
        self._due = time.time() + expected_seconds(self.calibration, cached, total)
        if self._handover:
            Path(self._handover.activity_file).write_text(f"{self._due} {self._activity}")

    def measure(
        self, function: Callable[..., None], repeats: int, endpoint: Role | None = None, **parameters: Any
    ) -> pd.DataFrame:
        """The samples of `repeats` trials of `function(trial, **parameters)`, measuring only the missing ones."""
        role = endpoint or self._role
        experiment, source = function.__name__, fingerprint(function)
        parameters = tidy.plain(parameters)
        context = context_for(self._longest, self.manifest.subjects[role].model)
        call = msgspec.json.encode([self.name, experiment, source, role, context, parameters], order="sorted")
        group_id = hashlib.sha256(call).hexdigest()[:16]
        keys = [f"{group_id}-{repeat}" for repeat in range(repeats)]
        groups = self._findings.groups
        for stale in [key for key, old in groups.items() if old.experiment == experiment and old.source != source]:
            del groups[stale]
        group = groups[group_id] = Group(experiment=experiment, source=source)

        def line() -> str:
            left = f", about {duration(self._due - time.time())} left" if self._due > time.time() else ""
            return f"Trial {len(group.keys) + 1} of {repeats}: {self._activity}{left}"

        missing = [key for key in keys if key not in self._trials]
        with self._exclusive(), nullcontext() if self._handover else ticking(line, in_place=True):
            if missing and role == self._role and not self._probed:
                self._probe()
            for repeat, key in enumerate(keys):
                if key in missing:
                    self._record(key, role, function, repeat, parameters)
                group.keys.append(key)
                self._save()
            if missing and role == self._role:
                self._probe()
        trials = [self._trials[key] for key in keys]
        print(f"{experiment}: {len(missing)} trials measured, {repeats - len(missing)} read from disk.")
        for warning in wording.disturbances(trials, self.manifest):
            print(warning)
        samples = tidy.samples(trials, self.manifest)
        return samples[~samples.warmup].reset_index(drop=True)

    def _record(
        self, key: str, role: Role, function: Callable[..., None], repeat: int, parameters: dict[str, Any]
    ) -> None:
        rig, calibration = self._rig(role), self.manifest.subjects[role].calibration

        def attempt() -> TrialRecord:
            started, clock = environment.now(), time.monotonic()
            trial = Trial(rig, calibration, repeat, seed=function.__name__)
            function(trial, **parameters)
            conditions = trial.watch.stop()
            rig.check_context()
            for sample in trial.samples:
                sample.tags = tidy.plain(sample.tags, taken=parameters)
            return TrialRecord(
                key=key,
                notebook=self.name,
                experiment=function.__name__,
                role=role,
                context=rig.context,
                repeat=repeat,
                parameters=parameters,
                started=started,
                duration_s=round(time.monotonic() - clock, 3),
                conditions=conditions,
                samples=trial.samples,
            )

        record = with_retries(attempt)
        store.append_trial(self.folder, record)
        self._trials[key] = record

    def _probe(self) -> None:
        """The same small read between groups of trials, to catch a machine that heats up or gets busy."""

        def drift_probe(trial: Trial, tokens: int) -> None:
            for _ in range(3):
                trial.ask("probe", trial.fresh_prompt(tokens), prompts.QUESTION)

        self._probed = True
        if self._link(self._role).local:
            tokens = min(self.calibration.probe_tokens, self._longest)
            self._record(f"{tidy.PROBE}-{prompts.nonce()}", self._role, drift_probe, 0, {"tokens": tokens})
