"""What a notebook leaves for the report: verdicts, paragraphs, figures and tables. Each is also shown in place."""

import html
import io
import math
import re
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path

import pandas as pd
from matplotlib.axes import Axes

from labutils.analysis import claims, verdicts
from labutils.analysis.verdicts import DISTURBED, HOSTED_RULES, TIME_IS_SILENT, TOO_QUICK
from labutils.common import paths
from labutils.common.errors import LabError
from labutils.measure.calibration import expected_seconds
from labutils.measure.notebook.context import Context
from labutils.measure.notebook.draft import Draft
from labutils.measure.notebook.prose import prose_before, read_prose
from labutils.plots import style
from labutils.reporting.claim_rows import claim_row
from labutils.reporting.table_text import csv_bytes, text_rows
from labutils.runs import disturbance
from labutils.runs.description import may_be_hosted
from labutils.runs.findings_files import item_file
from labutils.runs.records import Calibration, Findings, Manifest, ReportItem, Role, TrialRecord
from labutils.runs.server_facts import ModelInfo
from labutils.stats import CLEAR_HIT, NO_HIT, SHORTEST_TIMED_S, Estimate, estimate


class FindingsWriter:
    """The half of a notebook's `run` that leaves findings."""

    def __init__(self, title: str, longest: int, role: Role, context: Context) -> None:
        self.name = _file_name(context.notebook)
        self.longest = longest
        self._role, self._context = role, context
        self._draft = Draft(Findings(notebook=self.name, title=title, state="unfinished"))
        self._prose = read_prose(Path(context.file))
        self._saw_a_hit = True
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
    def model_in_words(self) -> str:
        """The model's name, for use in a sentence."""
        return self.model.in_words

    @property
    def calibration(self) -> Calibration:
        return self.manifest.endpoints[self._role].calibration

    def finish(self) -> None:
        """End the notebook. Its claims with no verdict are not measured, and its findings replace any earlier ones."""
        for claim_id, claim in claims.published().claims.items():
            if claim.notebook == self.name and claim_id not in self._draft.findings.claims:
                self.skip(claim_id)
        self._draft.finished = True
        self._save()

    def _save(self) -> None:
        _ = self.manifest  # this makes the run, if the notebook has not needed it yet
        self._context.save(self._draft)

    def judge(
        self,
        claim_id: str,
        values: Iterable[float] | Estimate | None,
        *,
        tokens: int | None = None,
        note: str | None = None,
        void: str | None = None,
        doubt: str | None = None,
        superseded: bool = False,
        evidence: str = "live",
        meaning: str = "",
        advice: str = "",
    ) -> None:
        """Give a claim the verdict of its rule. `values` holds one value for each trial, timed on `tokens`.

        `void` says why they show nothing, and `doubt` why they cannot refute the claim. Evidence other than live
        trials may bring its own Estimate. Only if the effect was found does `meaning` go into the section, and
        `advice` on page one. With no values, the claim is not measured.
        """
        claim = claims.published().claims[claim_id]
        if isinstance(values, Estimate) and math.isnan(values.low):
            values, void = [values.value], "There are too few conversations with such requests to give an interval."
        each_trial = [] if values is None or isinstance(values, Estimate) else list(map(float, values))
        if not self._can_answer(claim) or not (each_trial or isinstance(values, Estimate)):
            self.skip(claim_id)
            return
        measured = values if isinstance(values, Estimate) else estimate(each_trial)
        if claim.needs_hit and not self._saw_a_hit:
            void = NO_HIT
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
        outcome.values, outcome.advice = each_trial, advice
        if note:
            outcome.notes.append(note)
        self._add_prose_before(claim_id)
        self._draft.findings.items.pop(f"meaning/{claim_id}", None)  # the cell may have run before
        if meaning and outcome.verdict in verdicts.FOUND:
            self.say(f"meaning/{claim_id}", f"What it means: {meaning}")
        self._leave_verdict(outcome)

    def require_hit(self, speedups: Iterable[float]) -> None:
        """Give the control: cold ÷ cached for each trial. With no clear hit, losing the cache can show nothing."""
        self._saw_a_hit = estimate(speedups).low >= CLEAR_HIT

    def _can_answer(self, claim: claims.Claim) -> bool:
        right_server = not claim.servers or self.manifest.server.kind in claim.servers
        return right_server and bool(re.search(claim.models, self.model.name, re.IGNORECASE))

    def _doubt(self, claim: claims.Claim) -> str | None:
        if any(disturbance.causes(trial, self.manifest) for trial in self._evidence):
            return DISTURBED
        reused = any(sample.cached_reported for trial in self._evidence for sample in trial.samples)
        if "seconds" in claim.measure and may_be_hosted(self.manifest.server, self.model) and not reused:
            return HOSTED_RULES
        return None

    def skip(self, claim_id: str, why: str = "") -> None:
        """Record that a claim was not measured. With no `why`, the reason is what claims.toml says that it needs."""
        claim = claims.published().claims[claim_id]
        had_no_time = self._draft.findings.parameters.get(claim.counted_by) == 0 and self._can_answer(claim)
        needs = "time" if had_no_time or not claim.needs else claim.needs
        self._leave_verdict(verdicts.not_measured(claim_id, why, "" if why else needs))

    def _leave_verdict(self, outcome: verdicts.Outcome) -> None:
        self._draft.findings.claims[outcome.id] = outcome
        self._save()
        row = {name: html.escape(text) for name, text in claim_row(outcome).items()}
        _show(
            "<p><b>{verdict}</b> <code>{id}</code>: {statement}.<br>Published: {published}. "
            "Here: {measured}<br><i>{measure} {reasons}</i></p>".format(**row)
        )

    def say(self, name: str, text: str) -> None:
        """Leave a paragraph of plain text, here and in the report."""
        self._add(name, ReportItem(kind="text", text=text))
        _show(f"<p>{html.escape(text)}</p>")

    def disagree(self, name: str, text: str) -> None:
        """Leave a paragraph for the report's section on where this run and the articles disagree."""
        self._add(name, ReportItem(kind="disagreement", text=text))
        _show(f"<p><b>Unlike the article:</b> {html.escape(text)}</p>")

    def advise(self, name: str, text: str) -> None:
        """Leave a line for the list "What to do" on the report's first page."""
        self._add(name, ReportItem(kind="advice", text=text))
        _show(f"<p><b>What to do:</b> {html.escape(text)}</p>")

    def command(self, name: str, lines: str) -> None:
        """Leave lines that the reader is to copy."""
        self._add(name, ReportItem(kind="command", text=lines))
        _show(f"<pre>{html.escape(lines)}</pre>")

    def figure(self, name: str, ax: Axes, caption: str) -> None:
        """Leave a figure: here, as an SVG and a PNG file, and in the report."""
        drawings = {"svg": style.figure_bytes(ax, "svg"), "png": style.figure_bytes(ax, "png")}
        self._add(_file_name(name), ReportItem(kind="figure", text=caption), drawings)
        _show(f"<p><i>{html.escape(caption)}</i></p>", drawings["svg"])

    def table(self, name: str, table: pd.DataFrame, caption: str) -> None:
        """Leave a table: here, as a CSV file and in the report. A named index becomes its first columns."""
        table = table.reset_index(drop=not any(table.index.names))
        header, *body = rows = text_rows(table)
        self._add(_file_name(name), ReportItem(kind="table", text=caption, rows=rows), {"csv": csv_bytes(table)})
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

    def _add(self, name: str, item: ReportItem, files: Mapping[str, bytes] = {}) -> None:
        """`files` holds the item's forms on disk, by suffix."""
        earlier = self._draft.findings.items.get(name)
        if earlier and earlier.kind != item.kind:
            raise LabError(f"This notebook already has a {earlier.kind} named {name!r}. Pick another name.")
        self._add_prose_before(name)
        self._draft.findings.items[name] = item
        self._draft.files |= {item_file(self.name, name, suffix): content for suffix, content in files.items()}
        self._save()

    def _add_prose_before(self, name: str) -> None:
        for index, markdown in prose_before(name, self._prose).items():
            self._draft.findings.items.setdefault(f"prose/{index}", ReportItem(kind="prose", text=markdown))


def _show(markup: str, drawing: bytes | None = None) -> None:
    from IPython.display import HTML, SVG, display  # a dry run shows nothing, and need not import it

    if drawing:
        display(SVG(drawing))
    display(HTML(markup))


def _file_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w .()-]*", name):
        raise LabError(f"{name!r} becomes a file name, so it can hold only letters, digits, spaces and . _ - ( )")
    return name
