"""An audit in words and small tables, for the console, the PDF and the explorer."""

import json
from collections.abc import Sequence

import msgspec

from labutils.stats import format_quantity
from labutils.traffic.audit.auditor import Turn
from labutils.traffic.audit.causes import FIXES

Rows = list[list[str]]

SERVER_LOST = "The prompt was intact, but the server lost it"
_OTHER_FIXES = {
    "server lost it": "Keep the model loaded (OLLAMA_KEEP_ALIVE), and send titles and sub-agents to another model.",
    "summary requests": "Compact seldom, with a request that begins with the conversation's own prompt.",
}


class CauseCost(msgspec.Struct):
    cause: str
    requests: int
    lost_tokens: int
    uncached_tokens: int
    extra_tokens: int  # read again or, in a summary request, read at all
    seconds: float | None  # None unless every one of the requests was timed
    fix: str


def tokens_read_again(turn: Turn) -> int:
    """Return what a break cost or, with the prompt intact, what the server lost."""
    return turn.reread_tokens if turn.cause else turn.cached_expected - (turn.cached_reported or 0)


def costs_by_cause(turns: Sequence[Turn]) -> list[CauseCost]:
    """Return what each cause cost, the costliest first: by seconds where all were timed, else by extra tokens."""
    rows: dict[str, list[tuple[int, int, int, float | None]]] = {}
    for turn in turns:
        if turn.cause:
            row = (turn.lost_tokens, turn.uncached_tokens, turn.reread_tokens, turn.seconds)
            rows.setdefault(turn.cause, []).append(row)
        elif turn.summary:
            rows.setdefault("summary requests", []).append(
                (0, turn.uncached_tokens, turn.uncached_tokens, turn.seconds)
            )
        elif turn.server_lost:
            cached, lost = turn.cached_reported or 0, tokens_read_again(turn)
            rows.setdefault("server lost it", []).append((lost, turn.prompt_tokens - cached, lost, turn.seconds))
    costs = []
    for cause, found in rows.items():
        lost_each, uncached, reread, seconds = zip(*found, strict=True)
        total_s = None if None in seconds else sum(seconds)
        fix = (FIXES | _OTHER_FIXES)[cause]
        costs.append(CauseCost(cause, len(found), sum(lost_each), sum(uncached), sum(reread), total_s, fix))
    timed = all(cost.seconds is not None for cost in costs)
    return sorted(costs, key=lambda cost: -((cost.seconds or 0) if timed else cost.extra_tokens))


def overview_text(turns: Sequence[Turn]) -> str:
    starts, appends, breaks = (sum(turn.outcome == name for turn in turns) for name in ("start", "append", "break"))
    share = sum(turn.cached_expected for turn in turns) / sum(turn.prompt_tokens for turn in turns)
    text = (
        f"Requests: {len(turns):,} (starts {starts:,}, appends {appends:,}, breaks {breaks:,}). "
        f"The prompts allow {share:.1%} of all input to be cached"
    )
    if counted := [turn for turn in turns if turn.cached_reported is not None and not turn.truncated]:
        reported = sum(turn.cached_reported or 0 for turn in counted) / sum(turn.prompt_tokens for turn in counted)
        text += f"; the server reported {reported:.1%}, over the {len(counted):,} requests with a count"
    return f"{text}."


def printable(text: str | None) -> str:
    """Return the text on one line, with nothing that a terminal would act on."""
    return "".join(letter if letter.isprintable() else json.dumps(letter)[1:-1] for letter in text or "")


def _server_loss_text(turn: Turn) -> str:
    how = "by its own count" if turn.server_lost == "reported" else "inferred from time"
    return f"{SERVER_LOST if turn.outcome == 'append' else 'The server lost the rest too'} ({how})."


def live_line(turn: Turn) -> str:
    if turn.failed:
        cached = "failed or cancelled"
    elif turn.truncated:
        cached = "PROBABLY CUT by the server: raise its context"
    elif turn.cached_reported is not None:
        cached = f"cache {turn.cached_reported / turn.prompt_tokens:4.0%} reported"
    else:
        cached = f"cache {turn.cached_expected / turn.prompt_tokens:4.0%} expected"
    size = f"~{turn.prompt_tokens:,}" if turn.sized_by == "estimated" else f"{turn.prompt_tokens:,}"
    parts = [f"#{turn.index:<4}{cached}", f"{size:>8} tokens"]
    if turn.seconds is not None:
        parts.append(f"{turn.seconds:6.2f} s")
    if turn.cause:
        parts.append(f"BREAK: {turn.cause} at {turn.where}, about {turn.lost_tokens:,} tokens lost")
    else:
        parts.append("summary" if turn.summary else turn.outcome)
    if turn.server_lost:
        parts.append(_server_loss_text(turn))
    return "  ".join(parts)


def break_lines(turn: Turn, quote: bool = True) -> list[str]:
    """Return the lines that explain a break, or a miss that was the server's."""
    place = f"Request {turn.index} ({printable(turn.file)}, line {turn.line}) after request {turn.predecessor}"
    if not turn.cause:
        return [f"{place}: {_server_loss_text(turn)}"]
    took = "" if turn.seconds is None else f"; it took {format_quantity(turn.seconds, 's')}"
    quotes = [f"  before: {printable(turn.before)}", f"  after:  {printable(turn.after)}"] if quote else []
    return [
        f"{place}: {turn.cause}, first at {turn.where}",
        *quotes,
        f"  {turn.lost_tokens:,} tokens of the prefix lost, {turn.uncached_tokens:,} of {turn.prompt_tokens:,} "
        f"uncached{took}. {_server_loss_text(turn) if turn.server_lost else ''}".rstrip(),
        f"  fix: {FIXES[turn.cause]}",
    ]


def cost_rows(costs: Sequence[CauseCost]) -> Rows:
    timed = any(cost.seconds is not None for cost in costs)
    rows = [["cause", "requests", "prefix lost", "uncached", "extra work", "seconds"]]
    for cost in costs:
        tokens = (f"{count:,}" for count in (cost.requests, cost.lost_tokens, cost.uncached_tokens, cost.extra_tokens))
        rows.append([cost.cause, *tokens, "unknown" if cost.seconds is None else format_quantity(cost.seconds)])
    return rows if timed else [row[:-1] for row in rows]


def aligned_lines(rows: Rows) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join([printable(row[0]).ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]
