"""What the chart of a recording says: a bar for each request, reused against read. The PDF and the explorer draw it."""

from collections.abc import Sequence
from dataclasses import dataclass

from labutils.traffic.audit.findings.costs import totals_of
from labutils.traffic.audit.findings.explanations import extra_tokens
from labutils.traffic.audit.turns import Turn


@dataclass
class RequestBars:
    title: str
    total: list[int]
    reused: list[int]
    source: str  # of `reused`: reported by the server, inferred from its time, or expected from the prompts
    marked: list[Turn]  # the breaks, and the requests that the server lost


def request_bars_of(audited: Sequence[Turn]) -> RequestBars:
    total = [turn.truncated_to or turn.prompt_tokens for turn in audited]
    marked = [turn for turn in audited if turn.is_finding]
    if marked:
        again = sum(map(extra_tokens, marked))
        title = f"{len(marked)} of {len(total):,} requests missed the cache, so {again:,} tokens were read again"
    elif totals_of(audited, []).verdict == "all_clear":
        title = f"None of {len(total):,} requests missed the cache"
    else:
        title = f"None of {len(total):,} requests changes an earlier one; the server's hits are not confirmed"
    if cut := sum(turn.truncated for turn in audited):
        title = f"The server truncated {cut:,} of {len(total):,} prompts"
    return RequestBars(
        title=title,
        total=total,
        reused=[min(size, turn.cached_tokens) for size, turn in zip(total, audited, strict=True)],
        source=" or ".join(sorted({turn.cached_source for turn in audited}, reverse=True)),
        marked=marked,
    )
