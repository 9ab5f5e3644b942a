"""How a server's chat template renders an agent's requests, and how much of one prompt the next keeps."""

from dataclasses import dataclass
from functools import cached_property

from labutils import prompts
from labutils.clients.base import Rendered
from labutils.clients.usage import Json
from labutils.common.errors import Refused
from labutils.servers.connection import Connection
from labutils.traffic.audit import causes
from labutils.traffic.audit.layouts import shared_bytes
from labutils.traffic.audit.prompt_patterns import shared_length
from labutils.traffic.audit.turns import BYTES_PER_TOKEN
from labutils.traffic.record.request_formats import Prompt

REPLY_OPENING = 48  # characters; a template may open a reply in a way that the history does not repeat
_PROBE_TOOLS = [{"type": "function", "function": {"name": "a_probe", "description": "", "parameters": {}}}]


def tiny_chat() -> Json:
    return {"messages": prompts.messages([prompts.nonce(), prompts.QUESTION])}


class Template:
    """One model's view of recorded prompts. Each instance has nonces of its own, so it starts cold."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._nonces: dict[str, str] = {}

    def accepts(self, **fields: object) -> bool:
        """Return whether the server takes these fields. A model with no tools or no thinking refuses those."""
        chat = tiny_chat() | fields
        try:
            return bool(self._connection.render(chat) or self._connection.chat(chat))
        except Refused:
            return False

    @cached_property
    def takes_effort(self) -> bool:
        return self.accepts(reasoning_effort="low")

    @cached_property
    def takes_tools(self) -> bool:
        """Some templates take tools, and silently leave them out."""
        if not self.accepts(tools=_PROBE_TOOLS):
            return False
        plain = tiny_chat()
        if rendered := self._connection.render(plain | {"tools": _PROBE_TOOLS}):
            return "a_probe" in rendered.text
        without, with_them = (self._connection.chat(chat) for chat in (plain, plain | {"tools": _PROBE_TOOLS}))
        return (with_them.prompt_tokens or 0) > (without.prompt_tokens or 0)

    @cached_property
    def prints_tools_late(self) -> bool:
        """llama3.2's template puts tools in the last user turn, and not before the history as most do."""
        if not self.takes_tools:
            return False
        messages = prompts.messages([prompts.nonce(), "an_early_question", prompts.ANSWER, prompts.QUESTION])
        rendered = self._connection.render({"messages": messages, "tools": _PROBE_TOOLS})
        return bool(rendered and rendered.text.find("a_probe") > rendered.text.find("an_early_question"))

    def chat(self, prompt: Prompt) -> Json:
        # One nonce for each recorded model, since two models share no cache.
        chat = prompt.as_chat(self._nonces.setdefault(prompt.model, prompts.nonce()))
        if "reasoning_effort" in chat and not self.takes_effort:
            del chat["reasoning_effort"]
        return chat

    def render(self, prompt: Prompt) -> Rendered | None:
        return self._connection.render(self.chat(prompt))


@dataclass(frozen=True)
class Overlap:
    kept: float  # the share of the old prompt that the new one begins with
    breaks: bool


def compare_prompts(old: Prompt, new: Prompt, old_rendered: Rendered | None, new_rendered: Rendered | None) -> Overlap:
    """Compare two prompts as the server rendered them or, where it does not tell, in the assumed layout."""
    if old_rendered and new_rendered:
        kept = shared_length(old_rendered.units, new_rendered.units) / len(old_rendered.units)
        characters_lost = len(old_rendered.text) - shared_length(old_rendered.text, new_rendered.text)
        return Overlap(kept, breaks=characters_lost > REPLY_OPENING)
    same_settings = (old.model, old.effort) == (new.model, new.effort)
    kept = shared_bytes(old.parts, new.parts) / old.size if same_settings else 0
    return Overlap(kept, breaks=causes.first_difference(old, new) is not None)


def rough_tokens(prompt: Prompt, rendered: Rendered | None) -> int:
    """Return its tokens, as well as can be known before it is sent."""
    if rendered and rendered.tokens:
        return len(rendered.tokens)
    return max(1, (len(rendered.units) if rendered else prompt.size) // BYTES_PER_TOKEN)
