"""A request with what the prompts alone say of it, and the server's reply, before the two are weighed together."""

from dataclasses import dataclass, field

from labutils.runs.server_facts import Reply
from labutils.traffic.audit import causes, layouts
from labutils.traffic.audit.conversations import Request
from labutils.traffic.audit.heads import MissedHead
from labutils.traffic.audit.server.providers import Provider
from labutils.traffic.audit.turns import Turn
from labutils.traffic.record.request_formats import Part, Prompt
from labutils.traffic.record.upstream import Layout, Upstream

TEMPLATE_SLACK = 256  # bytes that a template may lose beyond a change before it is blamed in the change's place


@dataclass(eq=False, slots=True)
class Step:
    request: Request
    facts: Turn  # its place, time and sender
    provider: Provider
    server: Upstream | None
    reply: Reply | None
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
        self.turn, self.sent_s = self.facts, self.facts.time_s

    @property
    def follows(self) -> bool:
        return self.request.predecessor is not None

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

    def compare_with(self, basis: "Step") -> None:
        self.basis, old, new = basis, basis.shown, self.shown
        if not self.follows:
            self.kept, self.change = self.shared_with(basis), None
            return
        self.change = causes.change_between(old, new, self.request.after_summary)
        if self.layout == layouts.ASSUMED and self.change is None:
            self.kept = basis.size
            return
        self.kept = self.shared_with(basis)
        lost_by_change = old.size - layouts.shared_bytes(old.parts, new.parts)
        in_history = self.change is None or (old.system == new.system and old.tools == new.tools and self.kept > 0)
        if in_history and basis.size - self.kept > lost_by_change + (TEMPLATE_SLACK if self.change else 0):
            self.change = self._template_change(basis)
        elif self.kept >= basis.size:
            self.change = None

    def _template_change(self, basis: "Step") -> causes.Change:
        if self.layout.late_system == "first" and layouts.adds_system_message(basis.shown, self.shown):
            detail = "late_system"
        else:
            detail = "late_tools" if self.layout.tools == "last turn" and self.shown.tools else "thinking"
        was, now = ("\n".join(part.printed for part in step.printed) for step in (basis, self))
        return causes.Change("template", "rendered prompt", *causes.excerpts(was, now), detail)
