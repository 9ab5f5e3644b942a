"""An audit in words and small tables, for the console, the PDF and the explorer."""

import json
from collections.abc import Sequence
from itertools import groupby

from labutils.stats import format_quantity, format_seconds
from labutils.traffic.audit.findings.costs import CauseCost, charges_of
from labutils.traffic.audit.turns import Turn

Rows = list[list[str]]

MOST_NUMBERS = 6


def overview_text(turns: Sequence[Turn]) -> str:
    starts, appends, breaks = (sum(turn.outcome == name for turn in turns) for name in ("start", "append", "break"))
    share = sum(turn.cached_expected for turn in turns) / sum(turn.prompt_tokens for turn in turns)
    text = (
        f"Requests: {len(turns):,} (starts {starts:,}, appends {appends:,}, breaks {breaks:,}). "
        f"The prompts allow {share:.1%} of all input to be cached"
    )
    if with_count := [turn for turn in turns if turn.cached_reported is not None and not turn.truncated]:
        reported = sum(turn.cached_reported or 0 for turn in with_count) / sum(
            turn.prompt_tokens for turn in with_count
        )
        text += f"; the server reported {reported:.1%}, over {counted(len(with_count), 'whole prompt')} with a count"
    return f"{text}."


def printable(text: str | None) -> str:
    """Return the text on one line, with nothing that a terminal would act on."""
    if text and text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else json.dumps(letter)[1:-1] for letter in text or "")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def numbered(requests: Sequence[int]) -> str:
    """Return "request 3", or "requests 1, 2 and 7 to 10"."""
    runs = [[n for _, n in run] for _, run in groupby(enumerate(requests), lambda pair: pair[1] - pair[0])]
    names = [name for run in runs for name in ([f"{run[0]} to {run[-1]}"] if len(run) > 2 else map(str, run))]
    names = names if len(names) <= MOST_NUMBERS else [*names[:MOST_NUMBERS], "others"]
    listed = f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else names[0]
    return f"request{'s' if len(requests) > 1 else ''} {listed}"


def label_of(turn: Turn) -> str:
    """Return the cause that cost this request most."""
    return max(charges_of(turn), key=lambda charge: (charge.cause == "truncated", charge.tokens)).cause


def extra_tokens(turn: Turn) -> int:
    return turn.change_tokens + turn.server_lost_tokens


def _server_reason(turn: Turn) -> str:
    by = f" by {numbered(turn.evicted_by)}" if turn.evicted_by else ""
    if turn.options_changed:
        return f"{turn.server_cause}{by}, as {turn.server_detail} changed"
    if turn.server_cause == "expired" and turn.idle_s:
        return f"expired, after a pause of {format_seconds(turn.idle_s)}"
    if turn.server_cause == "stepped" and turn.cached_reported is not None:
        return f"stepped, resuming only at token {turn.cached_reported:,}"
    return f"{turn.server_cause}{by}" + (f" ({turn.server_detail.replace('_', ' ')})" if turn.server_detail else "")


def has_a_whole_size(turn: Turn) -> bool:
    """Return whether a truncated prompt's size is an estimate. Dense text leaves us only "more than was read"."""
    return turn.prompt_tokens > (turn.truncated_to or 0) + 1


def server_text(turn: Turn) -> str:
    if turn.truncated:
        whole = f"of about {turn.prompt_tokens:,} tokens" if has_a_whole_size(turn) else "tokens of a longer prompt"
        return f"truncated: the server read only {turn.truncated_to:,} {whole}"
    if turn.cause == "request_option":
        return _server_reason(turn)
    how = {"count": "by its own count", "time": "inferred from time", None: "inferred from its rules"}[turn.checked_by]
    return f"the server lost {turn.server_lost_tokens:,} tokens that were intact ({how}): {_server_reason(turn)}"


def live_line(turn: Turn) -> str:
    if turn.failed:
        cached = "failed or cancelled"
    elif turn.truncated:
        cached = "TRUNCATED"
    else:
        cached = f"cache {turn.cached_tokens / turn.prompt_tokens:4.0%} {turn.cached_source}"
    size = f"~{turn.prompt_tokens:,}" if turn.sized_by == "estimated" else f"{turn.prompt_tokens:,}"
    parts = [f"#{turn.index:<4}{cached}", f"{size:>8} tokens"]
    if turn.seconds is not None:
        parts.append(f"{turn.seconds:6.2f} s")
    if turn.cause:
        parts.append(f"BREAK: {turn.cause} at {turn.where}, about {turn.lost_tokens:,} tokens lost")
    elif turn.head_cause:
        parts.append(f"start, MISSED the head of #{turn.compared_with}: {turn.head_cause} at {turn.where}")
    else:
        parts.append("summary" if turn.summary else turn.outcome)
    if turn.server_cause:
        parts.append(server_text(turn))
    if turn.slow_cause and turn.slow_cause != "first_prompt":
        parts.append(f"slow: {turn.slow_cause.replace('_', ' ')}")
    return "  ".join(parts)


def change_text(turn: Turn) -> str:
    """Return what the request's own change cost."""
    if turn.head_cause:
        return (
            f"It could have shared {turn.change_tokens:,} more of its {turn.prompt_tokens:,} tokens with that request."
        )
    picture = ", beside a picture of unknown size" if turn.cause == "picture_removed" else ""
    return (
        f"{turn.lost_tokens:,} tokens of the prefix lost{picture}; {turn.change_tokens:,} of this request's "
        f"{turn.prompt_tokens:,} read again."
    )


def slow_text(turn: Turn) -> str:
    """Return why a request was slow, beside any loss of the cache."""
    assert turn.slow_cause is not None and turn.slow_s is not None
    about = "about " if turn.cached_reported is None else ""
    reasons = {
        "first_prompt": f"as the first of its conversation, with {about}{turn.read_tokens:,} tokens to read",
        "model_load": "mostly for the model to load",
        "new_text": f"because it added {about}{turn.read_tokens:,} new tokens, which no cache could have held",
        "queued": f"mostly for the server to finish request {turn.queued_behind}",
        "cancelled": "and was then cancelled with no answer, so whether it missed the cache is unknown",
        "unknown": f"although it had only {about}{turn.read_tokens:,} new tokens. The recording does not show why",
    }
    if turn.predecessor is not None and not turn.checked_by:
        reasons["unknown"] += ", and it may have been a miss"
    return f"Request {turn.index} waited {format_seconds(turn.slow_s)}, {reasons[turn.slow_cause]}."


def finding_lines(turn: Turn) -> list[str]:
    """Return the lines that explain a break, a missed head, or a loss that was the server's."""
    place = f"Request {turn.index} ({printable(turn.file)}, line {turn.line})"
    if turn.compared_with is not None:
        place += f" {'after' if turn.predecessor is not None else 'starts anew, like'} request {turn.compared_with}"
    if turn.seconds is not None:
        place += f", {format_quantity(turn.seconds, 's')}"
    if cause := turn.cause or turn.head_cause:
        lines = [
            f"{place}: {cause}, first at {turn.where}",
            f"  before: {printable(turn.before)}",
            f"  after:  {printable(turn.after)}",
            f"  {change_text(turn)}",
        ]
        lines += [f"  also: {server_text(turn)}"] if turn.server_cause else []
    else:
        lines = [f"{place}: {server_text(turn)}"]
    return lines + [f"  fix: {fix}" for fix in fixes_for(turn)]


def fixes_for(turn: Turn) -> list[str]:
    """Return what to do about a request, with the fix that saves most first."""
    return [charge.fix for charge in sorted(charges_of(turn), key=lambda each: -each.tokens)]


def cost_rows(costs: Sequence[CauseCost]) -> Rows:
    timed = any(cost.avoidable_s is not None for cost in costs)
    rows = [["cause", "requests", "prefix lost", "uncached", "extra work", "avoidable seconds"]]
    for cost in costs:
        tokens = (f"{count:,}" for count in (cost.requests, cost.lost_tokens, cost.uncached_tokens, cost.extra_tokens))
        rows.append([cost.cause, *tokens, "unknown" if cost.avoidable_s is None else format_quantity(cost.avoidable_s)])
    return rows if timed else [row[:-1] for row in rows]


def aligned_lines(rows: Rows) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join([printable(row[0]).ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]
