"""What the chart of a recording says: a bar for each request, reused against read. The PDF and the explorer draw it."""

from collections.abc import Sequence
from dataclasses import dataclass

from labutils.traffic.audit.auditor import Turn


@dataclass
class RequestBars:
    title: str
    total: list[int]
    reused: list[int]
    source: str  # of `reused`: "reported" if the server gave every count, and else "expected"
    marked: list[Turn]  # the breaks, and the requests that the server lost


def request_bars_of(audited: Sequence[Turn]) -> RequestBars:
    counted = all(turn.cached_reported is not None for turn in audited)
    reused = [(turn.cached_reported or 0) if counted else turn.cached_expected for turn in audited]
    total = [turn.prompt_tokens for turn in audited]
    broken = [turn for turn in audited if turn.cause]
    again = sum(turn.reread_tokens for turn in broken)
    title = f"{len(broken)} of {len(total):,} requests broke the cache, so {again:,} tokens were read again"
    return RequestBars(
        title=title if broken else f"None of {len(total):,} requests broke the cache",
        total=total,
        reused=list(map(min, total, reused)),
        source="reported" if counted else "expected",
        marked=[turn for turn in audited if turn.cause or turn.server_lost],
    )
