"""The lines with which an audit opens: the verdict, the time that could be saved, and how."""

from collections.abc import Sequence

from labutils.stats import format_seconds
from labutils.traffic.audit.auditor import Audit
from labutils.traffic.audit.findings.advice import fix_for
from labutils.traffic.audit.findings.costs import (
    CauseCost,
    Totals,
    costs_by_cause,
    follow_ups_to_check,
    totals_of,
    unchecked_starts,
)
from labutils.traffic.audit.findings.explanations import counted, has_a_whole_size, numbered, slow_text
from labutils.traffic.audit.turns import Turn

MOST_CAUSES = 3
SLOW_HEADING = "Slow requests in which we found no loss"
_SOURCES = {
    "reported": "by the server's counts",
    "inferred": "inferred from the server's times or rules",
    "expected": "worked out from the prompts",
}


def summary_lines(found: Audit) -> list[str]:
    costs = costs_by_cause(found.turns)
    lines = verdict_sentences(found, costs)
    for number, cost in enumerate(costs[:MOST_CAUSES], 1):
        lines += [f"{number}. {cause_line(cost)}", f"   {cost.fix}"]
    lines += warnings(found)
    if slow := slowest_turns(found.turns, MOST_CAUSES):
        lines += [f"{SLOW_HEADING}:", *(f"   {sentence}" for sentence in slow)]
    return lines


def slowest_turns(turns: Sequence[Turn], most: int) -> list[str]:
    """Return a sentence for each of the slowest requests that no lost cache accounts for."""
    slow = sorted((turn for turn in turns if turn.slow_cause), key=lambda turn: -(turn.slow_s or 0))
    sentences = [slow_text(turn) for turn in slow[:most]]
    if len(slow) > most:
        sentences.append(f"--json gives the slow_cause of {len(slow) - most:,} more.")
    return sentences


def verdict_sentences(found: Audit, costs: Sequence[CauseCost]) -> list[str]:
    totals = totals_of(found.turns, costs, found.damaged)
    sentences = [
        _truncation(found.turns),
        _waiting(totals, len(found.turns)),
        _accounting(totals, found.turns) if costs else None,
        _evidence(found, totals),
    ]
    return [sentence for sentence in sentences if sentence]


def cause_line(cost: CauseCost) -> str:
    seconds = f"about {format_seconds(cost.avoidable_s)}, " if cost.avoidable_s else ""
    if cost.cause == "truncated" and not cost.extra_tokens:
        return f"truncated: the model missed a part of {counted(cost.requests, 'prompt')}"
    pictures = ", beside pictures of unknown size" if cost.cause == "picture_removed" else ""
    return f"{cost.cause}: {seconds}{cost.extra_tokens:,} extra tokens in {counted(cost.requests, 'request')}{pictures}"


def warnings(found: Audit) -> list[str]:
    """Return what has cost nothing in this recording, but is known to in the next conversation."""
    if any("billing" in (turn.detail, turn.server_detail) for turn in found.turns):
        return []
    for step in (step for steps in found.steps for step in steps):
        if step.shown.system and step.shown.system[0].kind == "billing" and not step.provider.hosted:
            fix = fix_for("volatile_value", "billing", step.turn.server, step.turn.agent)
            return [
                "Also: the prompt opens with a line that differs in each conversation, so the next one will be read "
                f"from its start. {fix}"
            ]
    return []


def _truncation(turns: Sequence[Turn]) -> str | None:
    cut = [turn for turn in turns if turn.truncated]
    if not cut:
        return None
    least, most = (pick(turn.truncated_to or 0 for turn in cut) for pick in (min, max))
    size = f"{most:,}" if least == most else f"between {least:,} and {most:,}"
    text = f"THE SERVER TRUNCATED {counted(len(cut), 'prompt')} to {size} tokens ({numbered([t.index for t in cut])})."
    if sizes := [turn.prompt_tokens for turn in cut if has_a_whole_size(turn)]:
        return f"{text} The longest had about {max(sizes):,}, so the model did not see all that was sent."
    return f"{text} The model did not see all that was sent."


def _waiting(totals: Totals, requests: int) -> str | None:
    if totals.waited_s is None:
        return None
    text = f"Waited {format_seconds(totals.waited_s)} for the server to read {counted(totals.timed_requests, 'prompt')}"
    if totals.avoidable_s:
        text += f", of which about {format_seconds(totals.avoidable_s)} was avoidable"
    untimed = requests - totals.timed_requests
    return f"{text}. Another {untimed:,} had no time that we can use." if untimed else f"{text}."


def _accounting(totals: Totals, turns: Sequence[Turn]) -> str:
    sources = {turn.cached_source for turn in turns if turn.is_finding or turn.summary}
    named = [text for source, text in _SOURCES.items() if source in sources]
    how = ", ".join(f"partly {text}" for text in named) if len(named) > 1 else named[0]
    text = f"Extra tokens read: {totals.extra_tokens:,} ({how}). Unexplained: {totals.unexplained_tokens:,}."
    if totals.rounding_tokens:
        text += f" Another {totals.rounding_tokens:,} were read again at the very end of prompts, which is normal."
    return text


def _evidence(found: Audit, totals: Totals) -> str | None:
    if totals.verdict == "all_clear":
        kinds = " and ".join(sorted({f"{turn.checked_by}s" for turn in found.turns if turn.checked_by}))
        hits = sum(turn.checked_by is not None for turn in found.turns)
        limit = " A small loss would not show in times." if "times" in kinds else ""
        return (
            f"Nothing broke the cache: the server's {kinds} show a hit wherever one was possible "
            f"({counted(hits, 'request')}).{limit}"
        )
    opening = "The requests only append. " if totals.verdict == "unchecked" and totals.follow_ups else ""
    if unchecked := [turn.index for turn in follow_ups_to_check(found.turns) if turn.checked_by is None]:
        return (
            f"{opening}Not checked: whether the server kept its cache in {len(unchecked):,} of "
            f"{counted(totals.follow_ups, 'follow-up')} ({numbered(unchecked)}). For those, neither a cached count "
            "nor the time tells a hit from a miss. --replay measures them."
        )
    if starts := [turn.index for turn in unchecked_starts(found.turns)]:
        return (
            f"{opening}Not checked: whether {numbered(starts)} reused the head of an earlier conversation. Nothing in "
            "the recording tells. --replay measures that."
        )
    if totals.verdict != "unchecked":
        return None
    if found.damaged:
        return f"{opening}Not checked: the lines that could not be read."
    return "Not checked: whether the cache works. No request here that got an answer continues another."
