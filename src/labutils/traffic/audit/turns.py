"""What the audit found out about one request."""

from typing import Literal

import msgspec

BYTES_PER_TOKEN = 4
ServerCause = Literal["truncated", "reloaded", "evicted", "expired", "stepped", "provider_rule", "unknown"]
SlowCause = Literal["first_prompt", "model_load", "new_text", "queued", "cancelled", "unknown"]


class Turn(msgspec.Struct, kw_only=True):
    """One entry of --json's `requests`, which docs/audit.md explains."""

    index: int
    predecessor: int | None = None
    outcome: Literal["start", "append", "break"] = "start"
    cause: str | None = None
    detail: str | None = None
    head_cause: str | None = None
    compared_with: int | None = None
    shares_head: bool = False  # a start that the server could have served in good part from its cache
    where: str | None = None
    before: str | None = None
    after: str | None = None
    file: str = ""
    line: int = 0
    time_s: float | None = None
    client: str | None = None
    agent: str | None = None
    server: str = "unknown"
    model: str = ""
    summary: bool = False
    tools_changed: bool | None = None
    effort_changed: bool | None = None
    options_changed: tuple[str, ...] = ()  # those to which a loss is put down
    sized_by: str = "estimated"
    prompt_tokens: int = 0
    cached_expected: int = 0
    lost_tokens: int = 0
    uncached_tokens: int = 0
    cached_reported: int | None = None
    cached_inferred: int | None = None
    cached_predicted: int | None = None
    seconds: float | None = None
    waited_s: float | None = None
    load_s: float | None = None
    idle_s: float | None = None
    checked_by: Literal["count", "time"] | None = None
    server_lost: Literal["reported", "inferred"] | None = None
    server_cause: ServerCause | None = None
    server_detail: str | None = None
    evicted_by: tuple[int, ...] = ()
    change_tokens: int = 0
    server_lost_tokens: int = 0
    rounding_tokens: int = 0
    truncated: bool = False
    truncated_to: int | None = None
    failed: bool = False
    cancelled: bool = False
    slow_cause: SlowCause | None = None
    slow_s: float | None = None
    queued_behind: int | None = None

    @property
    def reread_tokens(self) -> int:
        """What the prompts alone make a server read again; growth does not count."""
        return min(self.lost_tokens, self.uncached_tokens)

    @property
    def cached_tokens(self) -> int:
        """What the server reused: by its count, or else by its time, or else as the prompts allow."""
        return next(n for n in (self.cached_reported, self.cached_inferred, self.cached_expected) if n is not None)

    @property
    def cached_source(self) -> str:
        if self.cached_reported is not None:
            return "reported"
        return "expected" if self.cached_inferred is None else "inferred"

    @property
    def read_tokens(self) -> int:
        return max(0, (self.truncated_to or self.prompt_tokens) - self.cached_tokens)

    @property
    def is_finding(self) -> bool:
        return bool(self.cause or self.head_cause or self.server_cause)
