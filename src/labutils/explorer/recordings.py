"""A recording's requests as bars, and each break with its cause."""

import html
import re
from collections.abc import Sequence
from difflib import SequenceMatcher
from functools import lru_cache
from itertools import groupby
from pathlib import Path
from typing import Any

import ipywidgets as widgets

from labutils.common import paths
from labutils.common.colors import PALE_BLUE, RED
from labutils.common.errors import LabError
from labutils.explorer.panel import Panel, html_rows, paragraphs
from labutils.explorer.widgets import LABELLED, Chart, set_options
from labutils.stats import format_seconds
from labutils.traffic.audit.auditor import Audit, audit
from labutils.traffic.audit.findings import explanations, summary
from labutils.traffic.audit.findings.costs import costs_by_cause
from labutils.traffic.audit.findings.request_bars import RequestBars, request_bars_of
from labutils.traffic.audit.turns import Turn
from labutils.traffic.record import recordings

CHANCE_MATCH = 3  # so few words and signs in a row can be alike in any two texts
MOST_BARS = 150  # more are drawn as one filled outline, which is far quicker
_WITH_UNITS = {name: f"{name} (tokens)" for name in ("prefix lost", "uncached", "extra work")} | {
    "avoidable seconds": "avoidable time (s)"
}


@lru_cache(maxsize=4)
def _audited(path: Path, version: int) -> Audit:
    return audit([path])


class RecordingsPanel(Panel):
    def __init__(self, named: Sequence[Path] = ()) -> None:
        self._named = named
        self.recording = widgets.Dropdown(description="Recording", layout={"width": "98%"}, **LABELLED)
        self.which = widgets.Dropdown(description="Break", layout={"width": "600px"}, **LABELLED)
        self.show_text = widgets.Checkbox(description="Show prompt text", indent=False, layout={"width": "auto"})
        self.summary, self.chart, self.detail = widgets.HTML(), Chart(), widgets.HTML()
        super().__init__([self.recording, self.which, self.show_text], [self.detail, self.chart, self.summary])

    def draw(self) -> None:
        set_options(self.recording, self._files())
        path = self.recording.value
        try:
            found = _audited(path, path.stat().st_mtime_ns)
        except LabError:
            set_options(self.which, {"none": (path, None)})
            raise
        bars = request_bars_of(found.turns)
        # With the path in its value, another recording opens on its own costliest break.
        breaks: dict[str, Any] = {_label(turn): (path, turn.index) for turn in _costliest_first(bars.marked)}
        set_options(self.which, breaks or {"none": (path, None)})
        chosen = next((turn for turn in bars.marked if turn.index == self.which.value[1]), None)
        self.detail.value = _explained(chosen, self.show_text.value) if chosen else ""
        costs = costs_by_cause(found.turns)
        header, *rows = explanations.cost_rows(costs)
        self.summary.value = (
            paragraphs([*summary.warnings(found), *found.notices[:5]], "warning")
            + paragraphs([" ".join(summary.verdict_sentences(found, costs)), explanations.overview_text(found.turns)])
            + paragraphs(summary.slowest_turns(found.turns, summary.MOST_CAUSES))
            + (html_rows([[_WITH_UNITS.get(name, name) for name in header], *rows]) if rows else "")
            + paragraphs([" ".join(found.basis)], "quiet")
        )
        self._draw_chart(bars, chosen)

    def _files(self) -> dict[str, Path]:
        folder = paths.recordings()
        own = sorted(recordings.find(folder) if folder.is_dir() else [], key=lambda file: -file.stat().st_mtime)
        files = {str(file): file for file in self._named}
        files |= {str(file.relative_to(folder)): file for file in own if file.stat().st_size}
        if not files:
            raise LabError("There is no recording under data/recordings. Make one with `make record` or `make agents`.")
        return files

    def _draw_chart(self, bars: RequestBars, chosen: Turn | None) -> None:
        def layer(name: str, tokens: list[int], color: str) -> dict[str, Any]:
            trace = {"y": tokens, "name": f"{name}, {bars.source}", "hovertemplate": "%{y:,} tokens"}
            if len(tokens) <= MOST_BARS:
                return trace | {"type": "bar", "marker": {"color": color}}
            return trace | {
                "stackgroup": "all",
                "fillcolor": color,
                "line": {"shape": "hvh", "width": 0, "color": color},
            }

        def marks(name: str, turns: list[Turn], size: int) -> dict[str, Any]:
            return {
                "x": [turn.index for turn in turns],
                "y": [bars.total[turn.index] for turn in turns],
                "text": [html.escape(_label(turn)) for turn in turns],
                "name": name,
                "mode": "markers",
                "marker": {
                    "symbol": "triangle-down",
                    "size": size,
                    "color": "#888888",
                    "line": {"color": "white", "width": 1},
                },
                "hovertemplate": "%{text}<extra></extra>",
            }

        read = [total - reused for total, reused in zip(bars.total, bars.reused, strict=True)]
        data = [layer("reused", bars.reused, PALE_BLUE), layer("read", read, RED)]
        if chosen:
            data.append(marks("break, or lost by the server", [turn for turn in bars.marked if turn != chosen], 10))
            data.append(marks("the chosen break", [chosen], 18))
        axes = {
            "xaxis": {"title": {"text": "request"}},
            "yaxis": {"title": {"text": "prompt (tokens)"}, "tickformat": ","},
        }
        self.chart.show(bars.title, data, 280, barmode="stack", hovermode="x unified", **axes)


def _costliest_first(turns: list[Turn]) -> list[Turn]:
    """Order by time where every one was timed, and else by tokens, as the audit does."""
    timed = all(turn.seconds is not None for turn in turns)
    return sorted(turns, key=lambda turn: -((turn.seconds or 0) if timed else explanations.extra_tokens(turn)))


def _label(turn: Turn) -> str:
    cause = explanations.label_of(turn).replace("_", " ")
    took = "" if turn.seconds is None else f", took {format_seconds(turn.seconds)}"
    return f"Request {turn.index}: {cause}, {explanations.extra_tokens(turn):,} tokens read again{took}"


def _explained(turn: Turn, show_text: bool) -> str:
    sentences = [f"Request {turn.index} is on line {turn.line} of the file."]
    if turn.cause or turn.head_cause:
        relation = "continues" if turn.cause else "starts a conversation like"
        sentences.append(f"It {relation} request {turn.compared_with} but differs from it at {turn.where}.")
        sentences.append(explanations.change_text(turn))
    if turn.server_cause:
        sentences.append(f"On the server's side: {explanations.server_text(turn)}.")
    text = paragraphs([" ".join(sentences), *(f"What to do: {fix}" for fix in explanations.fixes_for(turn))])
    if turn.where is None:
        return text
    if not show_text:
        return text + paragraphs(["Tick “Show prompt text” to see what changed."], "quiet")
    before, after = highlighted(turn.before or "", turn.after or "")
    return f'{text}<div class="lab-text"><code>before: {before}<br>after:  {after}</code></div>'


def highlighted(before: str, after: str) -> tuple[str, str]:
    """Return both excerpts as HTML, with the words that differ marked."""
    old, new = (re.findall(r"\w+|\W", text) for text in (before, after))
    blocks = SequenceMatcher(None, old, new, autojunk=False).get_matching_blocks()
    shared = [block for block in blocks if block.size > CHANCE_MATCH or block.a == block.b == 0]
    # Once the texts are back in step, their ends differ only in where they were cut.
    ends_are_cut = len(shared) > 1 and "…" in (before[-1:], after[-1:])

    def marked(words: list[str], starts: list[int]) -> str:
        same = {start + step for start, block in zip(starts, shared, strict=True) for step in range(block.size)}
        if ends_are_cut:
            same.update(range(starts[-1], len(words)))
        parts = []
        for is_same, stretch in groupby(enumerate(words), key=lambda numbered: numbered[0] in same):
            text = html.escape(explanations.printable("".join(word for _, word in stretch)))
            parts.append(text if is_same else f"<mark>{text}</mark>")
        return "".join(parts)

    return marked(old, [block.a for block in shared]), marked(new, [block.b for block in shared])
