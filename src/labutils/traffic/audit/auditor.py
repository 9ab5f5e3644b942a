"""Recordings as turns: what each request continues, what it could reuse, and what the server made of it."""

import re
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from labutils.common.errors import LabError
from labutils.traffic.audit.conversations import Conversations, Request
from labutils.traffic.audit.findings.advice import agent_of
from labutils.traffic.audit.heads import WORTH_SHARING, missed_head
from labutils.traffic.audit.server.providers import provider_of
from labutils.traffic.audit.server.weighing import weigh
from labutils.traffic.audit.steps import Step
from labutils.traffic.audit.turns import BYTES_PER_TOKEN, Turn
from labutils.traffic.record.recordings import Exchange, Recording
from labutils.traffic.record.request_formats import Part, Prompt

ASSUMED_LAYOUT = "No server rendered the prompts. The layout is assumed to be effort, system prompt, tools, history."
KNOWN_LAYOUT = "The prompts are laid out as their server does it, going by its own rendering or its published rules."
SIZED_BY = {
    "estimated": f"estimated, at {BYTES_PER_TOKEN} bytes a token or at the rate of the conversation's earlier counts",
    "scaled": "the server's count for each whole prompt, and estimated from their length for its parts",
    "counted": "counted by the server's tokenizer",
}
RECENT_STARTS = 4  # with which a new conversation is compared
WEIGHED_LIVE = 200  # the latest requests, which are the evidence for a live line


class Auditor:
    """Takes the exchanges of one recording in order. A later one can revise an earlier one."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._conversations = Conversations()
        self._step_of: dict[Request, Step] = {}
        self._latest_with: dict[tuple[Part, ...], Step] = {}  # each system prompt, and each list of tools
        self._starts: deque[Step] = deque(maxlen=RECENT_STARTS)

    def add(self, index: int, exchange: Exchange, prompt: Prompt) -> Step:
        headers = {name.lower(): str(value) for name, value in (exchange.headers or {}).items()}
        request = self._conversations.add(index, prompt, headers)
        for branch in self._conversations.revised:
            self._step_of[branch].change = None
        provider, user_agent = provider_of(exchange, prompt.model), headers.get("user-agent", "")
        facts = Turn(
            index=index,
            time_s=exchange.time_s,
            model=prompt.model,
            client=re.split(r"[ /]", user_agent)[0] or None,
            agent=agent_of(user_agent, prompt.system),
            failed=not exchange.complete or (exchange.status or 200) >= 400,
            cancelled=exchange.status is None and not exchange.complete and exchange.reply is not None,
        )
        step = Step(request, facts, provider, exchange.server, exchange.reply, exchange.rendering)
        if request.predecessor:
            step.compare_with(self._step_of[request.predecessor])
        else:
            self._compare_start(step)
            self._starts.append(step)
        self._step_of[request] = step
        if not facts.failed:
            self._latest_with[step.shown.system] = self._latest_with[step.shown.tools] = step
        self.steps.append(step)
        return step

    def add_and_weigh(self, exchange: Exchange, prompt: Prompt) -> Turn:
        step = self.add(len(self.steps), exchange, prompt)
        weigh(self.steps[-WEIGHED_LIVE:])
        return step.turn

    def _compare_start(self, step: Step) -> None:
        """Compare it with the closest of a few earlier requests, and see if it could have shared more with one."""
        related = [
            self._step_of.get(step.request.branched_from or step.request),
            self._latest_with.get(step.shown.system),
            self._latest_with.get(step.shown.tools),
            *self.steps[-1:],
        ]
        if step.size > WORTH_SHARING:
            related += reversed(self._starts)
        shared = {other: step.shared_with(other) for other in dict.fromkeys(filter(None, related))}
        if not shared:
            return
        step.basis = max(shared, key=shared.__getitem__)
        step.kept = most = shared[step.basis]
        if step.request.summarises_a_conversation or step.size - most < WORTH_SHARING:
            return
        tools_first = step.layout.tools == "first"
        for other, kept in shared.items():
            head = None if other.facts.failed else missed_head(other.shown, step.shown, tools_first)
            if head and kept + head.size > max(most, step.kept + WORTH_SHARING):
                most = kept + head.size
                head.size, head.of = min(most, step.size) - int(step.kept), other.request
                step.head = head


@dataclass
class Audit:
    steps: list[list[Step]] = field(default_factory=list)  # of each recording
    names: list[str] = field(default_factory=list)  # of the files, with which some notices begin
    notices: list[str] = field(default_factory=list)
    damaged: bool = False
    layout: str = ASSUMED_LAYOUT
    replayed: bool = False
    turns: list[Turn] = field(default_factory=list)

    def weigh(self) -> None:
        for steps in self.steps:
            weigh(steps)
        self.turns = [step.turn for steps in self.steps for step in steps]

    @property
    def basis(self) -> list[str]:
        """What the numbers rest on."""
        sizes = "; or ".join(SIZED_BY[name] for name in dict.fromkeys(turn.sized_by for turn in self.turns))
        lines = [self.layout, f"Tokens are {sizes}."]
        if any(turn.seconds is not None for turn in self.turns):
            when = "in a replay" if self.replayed else "while recording"
            lines.append(
                f"Seconds were measured {when}: the server's own timers or, with none, the first token. "
                "The avoidable part of a wait is estimated from the share of tokens that were read again."
            )
        return lines


def audit(files: Iterable[Path]) -> Audit:
    """Explain every request of these recordings. Conversations do not run on from one into the next."""
    result, requests = Audit(), 0
    for path in files:
        recording, auditor = Recording(path), Auditor()
        for line, exchange, prompt in recording:
            facts = auditor.add(requests, exchange, prompt).facts
            facts.file, facts.line = path.name, line
            requests += 1
        result.steps.append(auditor.steps)
        result.names.append(path.name)
        result.notices += recording.notices
        result.damaged |= recording.damaged
    if not requests:
        raise LabError(" ".join(["No chat request was found.", *result.notices[:3], "See docs/audit.md for formats."]))
    result.weigh()
    every_step = [step for steps in result.steps for step in steps]
    if all(step.knows_layout for step in every_step if step.follows) and any(step.knows_layout for step in every_step):
        result.layout = KNOWN_LAYOUT
    if held := sum(step.shown.continues_on_server for step in every_step):
        result.notices.append(
            f"{held} requests leave their history with the server (previous_response_id, or context). Each is taken "
            "to continue the request before it, and sizes leave out the model's replies."
        )
    return result
