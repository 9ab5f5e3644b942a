"""What a notebook leaves for the report: verdicts, paragraphs, figures and tables. Each is also shown in place."""

import html
import re
from collections.abc import Iterable
from pathlib import Path

import pandas as pd
from matplotlib.axes import Axes

from labutils import claims, disturbance, paths, plots, store, tidy, wording
from labutils.calibration import expected_seconds
from labutils.errors import LabError
from labutils.schema import Block, Findings, Role, TrialRecord
from labutils.stats import SHORTEST_TIMED_S, Estimate, estimate


class Notes:
    def __init__(self, folder: Path, name: str, findings: Findings, role: Role, draft: bool = False) -> None:
        self.folder, self.name, self._findings = folder, _file_name(name), findings
        self._out = folder / store.DRAFT if draft else folder
        self._evidence: list[TrialRecord] = []  # the trials that the notebook has used so far
        self.manifest = store.read_manifest(folder)
        if role not in self.manifest.subjects:
            raise LabError(f"This run has no {role} model. Continue it with labutils study --run, which adds one.")
        self.model, self.calibration = self.manifest.subjects[role].model, self.manifest.subjects[role].calibration
        self._save()

    def _save(self) -> None:
        store.write_findings(self._out, self.name, self._findings)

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
            self.skip(claim_id, wording.needs_server(claim))
            return
        measured, values = (values, []) if isinstance(values, Estimate) else (None, list(map(float, values)))
        measured = measured or estimate(values)
        if not re.search(claim.models, self.model.name, re.IGNORECASE):
            self.skip(claim_id, wording.needs_model(claim, measured))
            return
        if tokens:
            cold_s = expected_seconds(self.calibration, 0, tokens)
            if not self.calibration.time_speaks(cold_s):
                void = wording.TIME_IS_SILENT
            elif cold_s < SHORTEST_TIMED_S:
                void = wording.TOO_QUICK
        outcome = claims.judge(
            claim_id,
            measured,
            tokens=None if tokens is None else int(tokens),
            builtin=self.model.builtin,
            superseded=superseded,
            void=void,
            doubt=doubt or (self._doubt(claim) if evidence == "live" else None),
            evidence=evidence,
        )
        outcome.values = values
        outcome.notes += [note] if note else []
        self._leave(outcome)

    def _doubt(self, claim: claims.Claim) -> str | None:
        if any(disturbance.causes(trial, self.manifest) for trial in self._evidence):
            return wording.DISTURBED
        reused = any(sample.cached_reported for trial in self._evidence for sample in trial.samples)
        if "seconds" in claim.measure and wording.may_be_hosted(self.manifest.server, self.model) and not reused:
            return wording.HOSTED_RULES
        return None

    def skip(self, claim_id: str, why: str = wording.CUT_FOR_TIME) -> None:
        """Record why a claim was not measured, and how it could be."""
        self._leave(claims.not_measured(claim_id, why))

    def _leave(self, outcome: claims.Outcome) -> None:
        self._findings.claims[outcome.id] = outcome
        self._save()
        row = {name: html.escape(text) for name, text in wording.claim_row(outcome).items()}
        _show(
            "<p><b>{verdict}</b> <code>{id}</code>: {statement}.<br>Published: {published}. "
            "Here: {measured} {measure}<br><i>{notes}</i></p>".format(**row)
        )

    def say(self, name: str, text: str) -> None:
        """A paragraph of plain text, here and in the report."""
        self._add(name, Block(kind="text", text=text))
        _show(f"<p>{html.escape(text)}</p>")

    def figure(self, name: str, ax: Axes, caption: str) -> None:
        drawing = plots.svg(ax)
        store.write(self._out / "figures" / f"{self.name}-{_file_name(name)}.svg", drawing)
        self._add(name, Block(kind="figure", text=caption))
        _show(f"<p><i>{html.escape(caption)}</i></p>", drawing)

    def table(self, name: str, table: pd.DataFrame, caption: str) -> None:
        """A table, here, as a CSV file and in the report. A named index becomes its first columns."""
        table = table.reset_index(drop=not any(table.index.names))
        store.write(self._out / "tables" / f"{self.name}-{_file_name(name)}.csv", tidy.csv(table))
        header, *body = rows = tidy.printed(table)
        self._add(name, Block(kind="table", text=caption, rows=rows))
        _show(pd.DataFrame(body, columns=header).to_html(index=False) + f"<i>{html.escape(caption)}</i>")

    def derived(self, name: str, fresh: pd.DataFrame | None) -> tuple[pd.DataFrame | None, bool]:
        """Keep a small table made from outside data, so that the run stands without that data.

        With no `fresh` one: the table kept before, or else the reference run's, which the second value flags.
        """
        own, reference = (
            folder / "derived" / f"{_file_name(name)}.json" for folder in (self.folder, paths.bundled("data/reference"))
        )
        if fresh is not None:
            store.write(own, fresh.to_json(orient="table", index=any(fresh.index.names), double_precision=15).encode())
        for file in (own, reference):
            if file.exists():
                return pd.read_json(file, orient="table"), file is reference
        return None, False

    def _add(self, name: str, block: Block) -> None:
        if (earlier := self._findings.blocks.get(name)) and earlier.kind != block.kind:
            raise LabError(f"This notebook already has a {earlier.kind} named {name!r}. Pick another name.")
        self._findings.blocks[name] = block
        self._save()


def _show(markup: str, drawing: bytes | None = None) -> None:
    from IPython.display import HTML, SVG, display  # a dry run shows nothing, and need not import it

    if drawing:
        display(SVG(drawing))
    display(HTML(markup))


def _file_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w .-]*", name):
        raise LabError(f"{name!r} becomes a file name, so it can hold only letters, digits, spaces and . _ -")
    return name
