"""Page one of a study's report: the subject, the articles, the headlines, and what to do."""

from collections import Counter
from typing import get_args

from labutils.analysis.claims import published
from labutils.analysis.verdicts import FOUND, Outcome, Verdict, verdict_name
from labutils.reporting.claim_rows import claim_row
from labutils.reporting.document import Bar, BarGroup, Bullets, Chart, Document, Paragraph, Segment, Span
from labutils.reporting.texts import texts
from labutils.runs.description import model_notices, summary_of
from labutils.runs.saved_run import SavedRun

SET_UP = "00_setup"  # its findings belong to the method

_DIAGRAM = [
    Bar("First request", [Segment(0.8, "read", "all of it is read")], "a cold read: slow"),
    Bar("Appended to", [Segment(0.8, "cached", "comes from the cache"), Segment(0.2, "read", "read")], "a hit: quick"),
    Bar(
        "Changed early",
        [
            Segment(0.16, "cached", "cache"),
            Segment(0.04, "changed", "×"),
            Segment(0.8, "read", "read again from the change on"),
        ],
        "a break: slow again",
    ),
]


def add_opening(document: Document, run: SavedRun, problems: list[str]) -> None:
    document.markdown(texts().subject)
    document.add(Chart([BarGroup([], _DIAGRAM)], document.caption("Figure", texts().diagram)))
    _add_articles(document, run)
    document.callout(problems, "problem")
    document.callout(model_notices(run.manifest) + run.manifest.cuts + run.progress_notices, "notice")
    measured = [outcome for outcome in run.headlines if outcome.estimate]
    if measured:
        document.heading(
            "The four headline claims" if measured == run.headlines else "The headline claims that were measured"
        )
        caption = f"Grey is published, and blue is measured here. Each pair has its own scale. {texts().spread}"
        document.add(Chart(list(map(_beside_the_article, measured)), document.caption("Figure", caption)))
    else:
        _add_what_was_measured(document, run)
    _add_tally(document, run)
    _add_advice(document, run)


def _add_articles(document: Document, run: SavedRun) -> None:
    document.say("Two articles measured these effects. Their titles are our translations.")
    entries = [
        [
            Span(f"Article {number}: ", "strong"),
            Span(f"“{article.title}”, {article.publisher} (in {article.language}). {article.about}"),
        ]
        for number, article in published().articles.items()
    ]
    document.add(Bullets(entries))
    document.say(f"{summary_of(run.manifest)} The last section explains our terms.")


def _beside_the_article(outcome: Outcome) -> BarGroup:
    row, theirs, ours = claim_row(outcome), outcome.published or 0, outcome.measured or 0
    longest = max(theirs, ours)
    size = f", at {outcome.tokens:,} tokens" if outcome.tokens else ""
    if outcome.below_scale:
        size += ", which is below the article's length"
    bars = [
        Bar(
            f"Article {published().claims[outcome.id].article}",
            [Segment(theirs / longest, "published")],
            row["published"],
        ),
        Bar("Here", [Segment(max(0, ours) / longest, "measured")], row["measured"]),
    ]
    note = f"{row['measure'].removesuffix('.')}{size}."
    return BarGroup([Span(row["statement"], "strong"), Span(note, "note")], bars, [Span(row["verdict"], "verdict")])


def _add_what_was_measured(document: Document, run: SavedRun) -> None:
    entries = []
    for notebook, findings in run.findings.items():
        said = [item.text for item in findings.items.values() if item.kind == "text"]
        if notebook != SET_UP and findings.items:
            title = findings.title if findings.title.endswith(("?", ".")) else f"{findings.title}."
            entries.append([Span(f"{title} ", "strong"), Span(said[0] if said else "See its section.")])
    document.heading("What this run measured")
    if entries:
        document.add(Bullets(entries))
    else:
        document.say("It has no results yet.")


def _add_tally(document: Document, run: SavedRun) -> None:
    counts = Counter(outcome.verdict for outcome in run.outcomes.values())
    unmeasured = counts.pop("not_measured", 0)
    if not counts:
        return
    spans = [Span(f"Of the articles' {len(run.outcomes)} claims, this run tested {counts.total()}, and found ")]
    for verdict in get_args(Verdict):
        if verdict in counts:
            spans += [Span(f"{counts[verdict]}\N{NO-BREAK SPACE}"), Span(verdict_name(verdict), "verdict"), Span(", ")]
    spans[-1] = Span(f". The other {unmeasured} are listed at the end, with what each needs." if unmeasured else ".")
    document.add(Paragraph(spans))
    document.markdown(texts().verdicts, small=True)


def _add_advice(document: Document, run: SavedRun) -> None:
    lines = [
        outcome.advice or published().claims[name].advice
        for name, outcome in run.outcomes.items()
        if outcome.verdict in FOUND
    ]
    lines += [item.text for each in run.findings.values() for item in each.items.values() if item.kind == "advice"]
    if run.outcomes["speedup"].verdict == "not_reproduced":
        lines.insert(
            0,
            "The cache did not work here. Run “make check” on this server, and look for a proxy or a setting that "
            "changes each request.",
        )
    if any(lines):
        document.heading("What to do")
        document.add(Bullets([[Span(line)] for line in lines if line]))
