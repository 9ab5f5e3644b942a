"""Sends an agent's kind of request to a server, knowing beforehand how much of it the template keeps intact."""

from functools import cached_property

import msgspec

from labutils import prompts
from labutils.clients import Json
from labutils.clients.base import Rendered
from labutils.errors import LabError, Refused
from labutils.rig import Rig
from labutils.schema import Sample, Tag
from labutils.traffic import causes
from labutils.traffic.audit import BYTES_PER_TOKEN
from labutils.traffic.formats import Body, Prompt, PromptReader
from labutils.traffic.shapes import shared_length
from labutils.trial import Trial

REPLY_OPENING = 48  # characters; a template may open a reply in a way that the history does not repeat
_PROBE_TOOLS = [{"type": "function", "function": {"name": "a_probe", "description": "", "parameters": {}}}]


def tiny_chat() -> Json:
    return {"messages": prompts.messages([prompts.nonce(), prompts.QUESTION])}


class Template:
    """One model's view of recorded prompts. Each instance has nonces of its own, so it starts cold."""

    def __init__(self, rig: Rig) -> None:
        self._rig = rig
        self._nonces: dict[str, str] = {}

    def accepts(self, **fields: object) -> bool:
        """A model with no tools or no thinking refuses a request that mentions them."""
        chat = tiny_chat() | fields
        try:
            return bool(self._rig.render(chat) or self._rig.chat(chat))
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
        if rendered := self._rig.render(plain | {"tools": _PROBE_TOOLS}):
            return "a_probe" in rendered.text
        without, with_them = (self._rig.chat(chat) for chat in (plain, plain | {"tools": _PROBE_TOOLS}))
        return (with_them.prompt_tokens or 0) > (without.prompt_tokens or 0)

    @cached_property
    def prints_tools_late(self) -> bool:
        """llama3.2's template puts tools in the last user turn, and not before the history as most do."""
        if not self.takes_tools:
            return False
        messages = prompts.messages([prompts.nonce(), "an_early_question", prompts.ANSWER, prompts.QUESTION])
        rendered = self._rig.render({"messages": messages, "tools": _PROBE_TOOLS})
        return bool(rendered and rendered.text.find("a_probe") > rendered.text.find("an_early_question"))

    def chat(self, prompt: Prompt) -> Json:
        # One nonce for each recorded model, since two models share no cache.
        chat = prompt.as_chat(self._nonces.setdefault(prompt.model, prompts.nonce()))
        if "reasoning_effort" in chat and not self.takes_effort:
            del chat["reasoning_effort"]
        return chat

    def render(self, prompt: Prompt) -> Rendered | None:
        return self._rig.render(self.chat(prompt))


def kept_share(old: Rendered, new: Rendered) -> float:
    return shared_length(old.units, new.units) / len(old.units)


def breaks(old: Rendered, new: Rendered) -> bool:
    return len(old.text) - shared_length(old.text, new.text) > REPLY_OPENING


class Sender:
    """One conversation of a trial. Each sample is tagged with `broke`: whether the prompt before it was changed."""

    def __init__(self, trial: Trial) -> None:
        trial.get_ready(cold=True)
        self.template, self._trial, self._reader = Template(trial.rig), trial, PromptReader()
        self._last: tuple[Prompt, Rendered | None, int] | None = None

    def send(self, case: str, request: Json | Prompt, **tags: Tag) -> Sample:
        prompt = request if isinstance(request, Prompt) else self._read(request)
        rendered, reusable, broke = self.template.render(prompt), 0.0, False
        if self._last:
            old, old_rendered, old_tokens = self._last
            if old_rendered and rendered:
                reusable, broke = old_tokens * kept_share(old_rendered, rendered), breaks(old_rendered, rendered)
            else:
                found = causes.difference(old, prompt)
                reusable, broke = old_tokens * found.kept_bytes / old.size, bool(found.where)
        tags |= {"broke": broke, "rendered": rendered is not None}
        sample = self._trial.send(case, self.template.chat(prompt), about(prompt, rendered), round(reusable), **tags)
        self._last = prompt, rendered, sample.prompt_tokens
        return sample

    def _read(self, request: Json) -> Prompt:
        prompt = self._reader.read(msgspec.json.decode(msgspec.json.encode(request), type=Body))
        if prompt is None:
            raise LabError("A request needs at least one message.")
        return prompt


def about(prompt: Prompt, rendered: Rendered | None) -> int:
    """Its tokens, as well as can be known before it is sent."""
    if rendered and rendered.tokens:
        return len(rendered.tokens)
    return max(1, (len(rendered.units) if rendered else prompt.size) // BYTES_PER_TOKEN)
