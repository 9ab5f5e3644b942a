"""What a notebook leaves for the report: verdicts, paragraphs, figures and tables. Each is also shown in place."""

import html
import io
import re
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

import pandas as pd
from matplotlib.axes import Axes

from labutils.analysis import claims, verdicts
from labutils.analysis.claims import Claim
from labutils.analysis.verdicts import CUT_FOR_TIME, DISTURBED, HOSTED_RULES, TIME_IS_SILENT, TOO_QUICK
from labutils.common import paths
from labutils.common.errors import LabError
from labutils.measure.calibration import expected_seconds
from labutils.measure.notebook.context import Context
from labutils.measure.notebook.draft import Draft
from labutils.plots import style
from labutils.reporting.claim_rows import claim_row
from labutils.reporting.table_text import csv_bytes, text_rows
from labutils.runs import disturbance
from labutils.runs.description import may_be_hosted, server_name
from labutils.runs.findings_files import item_file
from labutils.runs.records import Calibration, Findings, Manifest, ReportItem, Role, TrialRecord
from labutils.runs.server_facts import ModelInfo
from labutils.stats import SHORTEST_TIMED_S, Estimate, estimate


class FindingsWriter:
    """The half of a notebook's `run` that leaves findings."""

    def __init__(self, title: str, longest: int, role: Role, context: Context) -> None:
        self.name = _file_name(context.notebook)
        self.longest = longest
        self._role, self._context = role, context
        self._draft = Draft(Findings(notebook=self.name, title=title, state="unfinished"))
        self._evidence: list[TrialRecord] = []  # the trials that the notebook has used so far

    @property
    def folder(self) -> Path:
        return self._context.folder

    @cached_property
    def manifest(self) -> Manifest:
        """What the run knows of its machine, server and models. In a new run, asking for it calibrates the model."""
        return self._context.open(self._role, self.longest)

    @property
    def model(self) -> ModelInfo:
        return self.manifest.endpoints[self._role].model

    @property
    def calibration(self) -> Calibration:
        return self.manifest.endpoints[self._role].calibration

    def finish(self) -> None:
        """Say that the notebook is at its end, so that its findings replace any earlier ones."""
        self._draft.finished = True
        self._save()

    def _save(self) -> None:
        _ = self.manifest  # this makes the run, if the notebook has not needed it yet
        self._context.save(self._draft)

    def judge(
        self,
        claim_id: str,
        values: Iterable[float] | Estimate,
        *,
        tokens: int | None = None,
        note: str | None = None,
        void: str | None = None,
        doubt: str | None = None,
        superseded: bool = False,
        evidence: str = "live",
    ) -> None:
        """Give a claim the verdict of its rule. `values` holds one value for each trial, timed on `tokens`.

        `void` says why they show nothing, and `doubt` why they cannot refute the claim. Evidence other than live
        trials may bring its own Estimate.
        """
        claim = claims.published().claims[claim_id]
        if claim.servers and self.manifest.server.kind not in claim.servers:
            self.skip(claim_id, _needs_server(claim))
            return
        each_trial = [] if isinstance(values, Estimate) else list(map(float, values))
        measured = values if isinstance(values, Estimate) else estimate(each_trial)
        if not re.search(claim.models, self.model.name, re.IGNORECASE):
            self.skip(claim_id, _needs_model(claim, measured))
            return
        if tokens:
            cold_s = expected_seconds(self.calibration, 0, tokens)
            if not self.calibration.time_shows_hits(cold_s):
                void = TIME_IS_SILENT
            elif cold_s < SHORTEST_TIMED_S:
                void = TOO_QUICK
        outcome = verdicts.judge(
            claim_id,
            measured,
            tokens=None if tokens is None else int(tokens),
            builtin=self.model.builtin,
            superseded=superseded,
            void=void,
            doubt=doubt or (self._doubt(claim) if evidence == "live" else None),
            evidence=evidence,
        )
        outcome.values = each_trial
        if note:
            outcome.notes.append(note)
        self._leave_verdict(outcome)

    def _doubt(self, claim: claims.Claim) -> str | None:
        if any(disturbance.causes(trial, self.manifest) for trial in self._evidence):
            return DISTURBED
        reused = any(sample.cached_reported for trial in self._evidence for sample in trial.samples)
        if "seconds" in claim.measure and may_be_hosted(self.manifest.server, self.model) and not reused:
            return HOSTED_RULES
        return None

    def skip(self, claim_id: str, why: str = CUT_FOR_TIME) -> None:
        """Record why a claim was not measured, and how it could be."""
        self._leave_verdict(verdicts.not_measured(claim_id, why))

    def _leave_verdict(self, outcome: verdicts.Outcome) -> None:
        self._draft.findings.claims[outcome.id] = outcome
        self._save()
        row = {name: html.escape(text) for name, text in claim_row(outcome).items()}
        _show(
            "<p><b>{verdict}</b> <code>{id}</code>: {statement}.<br>Published: {published}. "
            "Here: {measured} {measure}<br><i>{notes}</i></p>".format(**row)
        )

    def say(self, name: str, text: str) -> None:
        """Leave a paragraph of plain text, here and in the report."""
        self._add(name, ReportItem(kind="text", text=text))
        _show(f"<p>{html.escape(text)}</p>")

    def figure(self, name: str, ax: Axes, caption: str) -> None:
        """Leave a figure: here, as an SVG file and in the report."""
        drawing = style.svg_bytes(ax)
        self._add(_file_name(name), ReportItem(kind="figure", text=caption), drawing)
        _show(f"<p><i>{html.escape(caption)}</i></p>", drawing)

    def table(self, name: str, table: pd.DataFrame, caption: str) -> None:
        """Leave a table: here, as a CSV file and in the report. A named index becomes its first columns."""
        table = table.reset_index(drop=not any(table.index.names))
        header, *body = rows = text_rows(table)
        self._add(_file_name(name), ReportItem(kind="table", text=caption, rows=rows), csv_bytes(table))
        _show(pd.DataFrame(body, columns=header).to_html(index=False) + f"<i>{html.escape(caption)}</i>")

    def derived(self, name: str, fresh: pd.DataFrame | None) -> tuple[pd.DataFrame | None, bool]:
        """Keep a small table made from outside data, so that the run stands without that data.

        Return the table, and whether it is borrowed from the reference run. That happens where there is no `fresh`
        one and the run has kept none before.
        """
        path = f"derived/{_file_name(name)}.json"
        if fresh is not None:
            text = fresh.to_json(orient="table", index=any(fresh.index.names), double_precision=15)
            self._draft.files[path] = text.encode()
            self._save()
            return pd.read_json(io.StringIO(text), orient="table"), False
        if (self.folder / path).exists():
            return pd.read_json(self.folder / path, orient="table"), False
        if (paths.reference_run() / path).exists():
            return pd.read_json(paths.reference_run() / path, orient="table"), True
        return None, False

    def _add(self, name: str, item: ReportItem, content: bytes = b"") -> None:
        if (earlier := self._draft.findings.items.get(name)) and earlier.kind != item.kind:
            raise LabError(f"This notebook already has a {earlier.kind} named {name!r}. Pick another name.")
        self._draft.findings.items[name] = item
        if path := item_file(self.name, name, item):
            self._draft.files[path] = content
        self._save()


def _show(markup: str, drawing: bytes | None = None) -> None:
    from IPython.display import HTML, SVG, display  # a dry run shows nothing, and need not import it

    if drawing:
        display(SVG(drawing))
    display(HTML(markup))


def _file_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w .()-]*", name):
        raise LabError(f"{name!r} becomes a file name, so it can hold only letters, digits, spaces and . _ - ( )")
    return name


def _needs_server(claim: Claim) -> str:
    return f"Only {server_name(claim.servers[0])} can answer this. To measure it: labutils study --host ITS_ADDRESS."


def _needs_model(claim: Claim, measured: Estimate) -> str:
    return (
        f"Only those models' templates can answer this; with the one here it was {measured.text(claim.unit)} "
        f"[{claim.measure}]. To measure it: labutils study --only {claim.notebook[3:]} --depth-model ONE_OF_THEM."
    )
