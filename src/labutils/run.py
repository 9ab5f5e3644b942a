"""What a notebook holds: `measure` gives trials, from disk or from the server; the rest leaves findings."""

import atexit
import hashlib
import html
import io
import re
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, nullcontext
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import pandas as pd
from IPython.display import HTML, SVG, display
from matplotlib import pyplot
from matplotlib.axes import Axes

from labutils import claims, environment, paths, prompts, store, tidy, wording
from labutils.calibration import expected_seconds
from labutils.errors import LabError
from labutils.fingerprint import fingerprint
from labutils.progress import duration, ticking
from labutils.schema import Block, Findings, Group, Role, Settings, TrialRecord
from labutils.session import Access, Session, handed_over, join, open_session
from labutils.stats import estimate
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
) -> "Run":
    """Start a notebook. `longest` is its longest prompt in tokens, and `role` picks the study's model.

    By hand, with no `run_dir`, today's notebooks share one folder for each server and model.
    """
    _kernel_lifetime.close()  # running the cell again must not leave a second server
    return Run(name, title, run_dir, longest, role, host, model)


class Run:
    def __init__(
        self,
        name: str,
        title: str,
        run_dir: str | Path | None,
        longest: int,
        role: Role,
        host: str | None,
        model: str | None,
    ) -> None:
        self._handover = handed_over()
        self.name = _file_name(self._handover.notebook if self._handover else name)
        self._longest, self._role, self._access, self._named_model = longest, role, Access(host), model
        self._activity, self._due, self._probed = "", 0.0, False
        self.folder = Path(run_dir).expanduser() if run_dir else self._todays_folder()
        with self._exclusive():
            known = (self.folder / store.MANIFEST).exists() and role in store.read_manifest(self.folder).subjects
            if not known or (not self._handover and (host or model or not run_dir)):
                self.rig  # noqa: B018  calibrates, and refuses another server or model
            self.manifest = store.read_manifest(self.folder)
            self.model = self.manifest.subjects[role].model
            self.calibration = self.manifest.subjects[role].calibration
            self._trials, _ = store.read_trials(self.folder)
            self._findings = Findings(title=title, state="unfinished" if self._handover else "by_hand")
            self._save()
        if not self._handover:
            for notice in [f"Run folder: {self.folder}", *wording.model_notices(self.manifest)]:
                print(notice)

    @cached_property
    def session(self) -> Session:
        """Opened only when needed, so a finished run replays with no server."""
        return join(self._handover) if self._handover else _kernel_lifetime.enter_context(open_session(self._access))

    @cached_property
    def rig(self) -> Rig:
        session, role = self.session, self._role
        if self._handover:
            model = store.read_manifest(self.folder).subjects[role].model
        else:
            manifest = environment.manifest_for(self.folder, session, Settings())
            model = environment.choose_model(self.folder, manifest, session, role, self._named_model, False)
            if session.is_paid(model):
                raise LabError("This endpoint may charge for tokens. Use `labutils study`, which asks first.")
        limit, cause = environment.prompt_limit(session, role, model, self._longest)
        if limit < self._longest:
            raise LabError(f"Prompts of {self._longest:,} tokens do not fit: {cause}. At most {limit:,} do.")
        if not self._handover:
            environment.add_subject(manifest, session, role, model, self._longest)
            store.write_json(self.folder / store.MANIFEST, manifest)
        return Rig(session.client, session.names[role], model, context_for(self._longest, model), self._announce)

    def _todays_folder(self) -> Path:
        choice = repr((self._access.host, self._named_model, self.session.client.server))
        return paths.runs() / f"{date.today()}-by-hand-{hashlib.sha256(choice.encode()).hexdigest()[:6]}"

    def _exclusive(self) -> Any:
        return nullcontext() if self._handover else store.locked(self.folder)

    def _save(self) -> None:
        store.write_findings(self.folder, self.name, self._findings)

    def _announce(self, case: str, cached: int, total: int) -> None:
        self._activity = f"{case}, reading {total - cached:,} of {total:,} tokens"
        self._due = time.time() + expected_seconds(self.calibration, cached, total)
        if self._handover:
            Path(self._handover.activity_file).write_text(f"{self._due} {self._activity}")

    def measure(self, function: Callable[..., None], repeats: int, **parameters: Any) -> pd.DataFrame:
        """The samples of `repeats` trials of `function(trial, **parameters)`, measuring only the missing ones."""
        experiment, source = function.__name__, fingerprint(function)
        parameters = tidy.plain(parameters)
        context = context_for(self._longest, self.model)
        call = msgspec.json.encode([self.name, experiment, source, self._role, context, parameters], order="sorted")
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
            if missing and not self._probed:
                self._probe()
            for repeat, key in enumerate(keys):
                if key in missing:
                    self._record(key, function, repeat, parameters)
                group.keys.append(key)
                self._save()
            if missing:
                self._probe()
        trials = [self._trials[key] for key in keys]
        print(f"{experiment}: {len(missing)} trials measured, {repeats - len(missing)} read from disk.")
        for warning in wording.disturbances(trials, self.manifest):
            print(warning)
        samples = tidy.samples(trials, self.manifest)
        return samples[~samples.warmup].reset_index(drop=True)

    def _record(self, key: str, function: Callable[..., None], repeat: int, parameters: dict[str, Any]) -> None:
        rig = self.rig

        def attempt() -> TrialRecord:
            started, clock = environment.now(), time.monotonic()
            trial = Trial(rig, self.calibration, repeat, seed=function.__name__)
            function(trial, **parameters)
            conditions = trial.watch.stop()
            rig.check_context()
            for sample in trial.samples:
                sample.tags = tidy.plain(sample.tags)
            return TrialRecord(
                key=key,
                notebook=self.name,
                experiment=function.__name__,
                role=self._role,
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
            for _ in range(2):
                trial.ask("probe", trial.fresh_prompt(tokens), prompts.QUESTION)

        self._probed = True
        if self.session.is_local(self.model):
            tokens = min(self.calibration.probe_tokens, self._longest)
            self._record(f"{tidy.PROBE}-{prompts.nonce()}", drift_probe, 0, {"tokens": tokens})

    def judge(
        self,
        claim_id: str,
        values: Iterable[float],
        *,
        tokens: int | None = None,
        note: str | None = None,
        void: str | None = None,
        superseded: bool = False,
        server: str | None = None,
    ) -> None:
        """Give a claim the verdict of its rule. `values` holds one value for each trial.

        `server` is the kind that they came from, if not the run's own.
        """
        claim = claims.published().claims[claim_id]
        if claim.servers and (server or self.manifest.server.kind) not in claim.servers:
            self.skip(claim_id, wording.needs_server(claim))
            return
        values = [float(value) for value in values]
        outcome = claims.judge(
            claim_id,
            estimate(values),
            tokens=None if tokens is None else int(tokens),
            builtin=self.model.builtin,
            superseded=superseded,
            void=void,
        )
        outcome.values = values
        outcome.notes += [note] if note else []
        self._leave(outcome)

    def skip(self, claim_id: str, why: str = wording.CUT_FOR_TIME) -> None:
        """Record why a claim was not measured, and how it could be."""
        self._leave(claims.not_measured(claim_id, why))

    def _leave(self, outcome: claims.Outcome) -> None:
        self._findings.claims[outcome.id] = outcome
        self._save()
        row = {name: html.escape(text) for name, text in wording.claim_row(outcome).items()}
        display(
            HTML(
                "<p><b>{verdict}</b> <code>{id}</code>: {statement}.<br>Published: {published}. "
                "Here: {measured} {measure}<br><i>{notes}</i></p>".format(**row)
            )
        )

    def say(self, name: str, text: str) -> None:
        """A paragraph of plain text, here and in the report."""
        self._add(name, Block(kind="text", text=text))
        display(HTML(f"<p>{html.escape(text)}</p>"))

    def figure(self, name: str, ax: Axes, caption: str) -> None:
        drawing = io.BytesIO()
        figure = ax.get_figure(root=True)
        assert figure is not None
        figure.savefig(drawing, format="svg", bbox_inches="tight", metadata={"Date": None})
        pyplot.close(figure)
        store.write(self.folder / "figures" / f"{self.name}-{_file_name(name)}.svg", drawing.getvalue())
        self._add(name, Block(kind="figure", text=caption))
        display(SVG(drawing.getvalue()), HTML(f"<p><i>{html.escape(caption)}</i></p>"))

    def table(self, name: str, table: pd.DataFrame, caption: str) -> None:
        """A table, here, as a CSV file and in the report. A named index becomes its first columns."""
        table = table.reset_index(drop=not any(table.index.names))
        store.write(self.folder / "tables" / f"{self.name}-{_file_name(name)}.csv", tidy.csv(table))
        header, *body = rows = tidy.printed(table)
        self._add(name, Block(kind="table", text=caption, rows=rows))
        display(HTML(pd.DataFrame(body, columns=header).to_html(index=False) + f"<i>{html.escape(caption)}</i>"))

    def _add(self, name: str, block: Block) -> None:
        if (earlier := self._findings.blocks.get(name)) and earlier.kind != block.kind:
            raise LabError(f"This notebook already has a {earlier.kind} named {name!r}. Pick another name.")
        self._findings.blocks[name] = block
        self._save()


def _file_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w .-]*", name):
        raise LabError(f"{name!r} becomes a file name, so it can hold only letters, digits, spaces and . _ -")
    return name
