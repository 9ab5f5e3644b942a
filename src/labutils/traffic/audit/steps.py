"""A request with what the prompts alone say of it, and the server's reply, before the two are weighed together."""

from dataclasses import dataclass, field

import msgspec

from labutils.runs.server_facts import Reply
from labutils.traffic.audit import causes, layouts
from labutils.traffic.audit.conversations import Request
from labutils.traffic.audit.heads import MissedHead
from labutils.traffic.audit.server.providers import Provider
from labutils.traffic.audit.turns import Turn
from labutils.traffic.record.request_formats import Part, Prompt
from labutils.traffic.record.upstream import BLOCK_BYTES, Layout, Rendering, Upstream

TEMPLATE_SLACK = 256  # bytes that a template may lose beyond a change before it is blamed in the change's place
LAYOUT_SLACK = 0.15  # of a prompt; a template's own wrapping can shift the place of a change by this much


@dataclass(eq=False, slots=True)
class Step:
    request: Request
    facts: Turn  # its place, time and sender
    provider: Provider
    server: Upstream | None
    reply: Reply | None
    rendering: Rendering | None = None  # as the recorder had the server render it
    layout: Layout = field(init=False)
    shown: Prompt = field(init=False)  # without what the server leaves out
    size: int = field(init=False)  # bytes, as the server prints it
    basis: "Step | None" = None  # its predecessor or, for a start, the closest earlier request
    kept: float = 0  # bytes of the basis that it begins with
    change: causes.Change | None = None  # None if it only appends
    head: MissedHead | None = None
    rendered: bool = False  # `kept` comes from the server's own rendering of both prompts
    rendered_tokens: int | None = None
    predicted_share: float | None = None  # in a replay: what the server should still hold of it
    sent_s: float | None = field(init=False)  # when the reply's request was sent, in a replay too
    turn: Turn = field(init=False)  # the result, once weighed

    def __post_init__(self) -> None:
        known = self.server.layout if self.server else None
        self.layout = known or (Layout(tools=self.provider.tools) if self.provider.tools else layouts.ASSUMED)
        self.shown = layouts.visible(self.request.prompt, self.layout, self.provider.ignores)
        is_shortened = self.layout.thinking == "last turn" or self.layout.tools == "last turn"
        self.size = sum(part.size for part in self.printed) if is_shortened else self.shown.size
        if self.reply and not self.reply.wait_s:  # a line of someone's own making may have only the total
            self.reply = msgspec.structs.replace(self.reply, wait_s=self.reply.total_s)
        self.turn, self.sent_s = self.facts, self.facts.time_s

    @property
    def follows(self) -> bool:
        return self.request.predecessor is not None

    @property
    def count(self) -> int:
        """The server's count of the prompt's tokens, or 0."""
        return (self.reply.prompt_tokens or 0) if self.reply else 0

    @property
    def was_read(self) -> bool:
        """Whether the server read the prompt. It can do that and then fail, or be cancelled, while it writes."""
        if not self.facts.failed:
            return True
        return self.reply is not None and (self.count > 0 or self.reply.wait_s < self.reply.total_s)

    @property
    def knows_layout(self) -> bool:
        return self.rendered or bool(self.provider.tools or (self.server and self.server.layout))

    @property
    def printed(self) -> tuple[Part, ...]:
        return self.shown.parts if self.layout == layouts.ASSUMED else layouts.in_order(self.shown, self.layout)

    def shared_with(self, other: "Step") -> int:
        if (other.shown.model, other.shown.effort) != (self.shown.model, self.shown.effort):
            return 0
        return layouts.shared_bytes(other.printed, self.printed)

    def compare_with(self, predecessor: "Step") -> None:
        self.basis = predecessor
        self._compare_in_layout(predecessor)
        same_settings = (predecessor.shown.model, predecessor.shown.effort) == (self.shown.model, self.shown.effort)
        if predecessor.rendering and self.rendering and same_settings:
            self._follow_rendering(predecessor, layouts.lost_share(predecessor.rendering, self.rendering))

    def _compare_in_layout(self, basis: "Step") -> None:
        old, new = basis.shown, self.shown
        self.change = causes.change_between(old, new, self.request.after_summary)
        if self.layout == layouts.ASSUMED and self.change is None:
            self.kept = basis.size
            return
        self.kept = self.shared_with(basis)
        lost_by_change = old.size - layouts.shared_bytes(old.parts, new.parts)
        in_history = self.change is None or (self._has_head_of(basis) and self.kept > 0)
        if in_history and basis.size - self.kept > lost_by_change + (TEMPLATE_SLACK if self.change else 0):
            self.change = self._template_change(basis)
        elif self.kept >= basis.size:
            self.change = None

    def _follow_rendering(self, basis: "Step", lost: float) -> None:
        """Let the server's rendering decide where it clearly differs from the layout, which is finer if they agree."""
        lost_in_layout = 1 - self.kept / basis.size
        if not lost:
            if basis.size - self.kept > 3 * BLOCK_BYTES:  # a change nearer to the end does not show in whole blocks
                self.kept, self.change = basis.size, None
        elif self.change is None or abs(lost - lost_in_layout) > LAYOUT_SLACK:
            self.kept, self.rendered = (1 - lost) * basis.size, True
            if lost > lost_in_layout and self._has_head_of(basis):
                self.change = self._hidden_change(basis)

    def _has_head_of(self, other: "Step") -> bool:
        return other.shown.system == self.shown.system and other.shown.tools == self.shown.tools

    def _template_change(self, basis: "Step") -> causes.Change:
        if self.layout.late_system == "first" and layouts.adds_system_message(basis.shown, self.shown):
            detail = "late_system"
        else:
            detail = "late_tools" if self.layout.tools == "last turn" and self.shown.tools else "thinking"
        was, now = ("\n".join(part.printed for part in step.printed) for step in (basis, self))
        return causes.Change("template", "rendered prompt", *causes.excerpts(was, now), detail)

    def _hidden_change(self, basis: "Step") -> causes.Change:
        """Return a change of which only the place is known, since a recording holds no rendered text."""
        before = f"(the text from about {self.kept / basis.size:.0%} of the prompt on)"
        return causes.Change("template", "rendered prompt", before, "(other text; --host shows it)")
