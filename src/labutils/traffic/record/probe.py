"""Asks a local server how it renders prompts, without touching its cache."""

from contextlib import suppress
from functools import cached_property

import msgspec

from labutils.clients.address import Address
from labutils.clients.base import Client
from labutils.clients.detect import client_for
from labutils.clients.usage import Json
from labutils.common.errors import LabError, Refused, ServerGone
from labutils.runs.server_facts import ModelInfo
from labutils.traffic.record.request_formats import PromptReader
from labutils.traffic.record.request_settings import Body, keep_alive_s, ollama_settings
from labutils.traffic.record.upstream import Layout, Rendering, Upstream

TIMEOUT_S = 2
_TOOL = {"type": "function", "function": {"name": "a_tool", "description": "", "parameters": {}}}
_SYSTEM = {"role": "system", "content": "a_system_prompt"}
_EARLY = {"role": "user", "content": "an_early_question"}
_ANSWER = {"role": "assistant", "content": "an_answer"}
_LATE = {"role": "user", "content": "a_late_question"}


class Probe:
    """Asks Ollama or llama-server about the model that is answering a request.

    The server only renders our chats, and reads none. They carry the request's own load options, so the model stays
    loaded and its cache stays as it is.
    """

    def __init__(self, address: Address) -> None:
        self._address = Address(address.url.removesuffix("/v1"))
        self._models: dict[str, ModelInfo | None] = {}
        self._layouts: dict[str, Layout | None] = {}  # None for a model that is not rendered
        self.learnt: dict[str | None, Upstream] = {}  # for each model

    @cached_property
    def _client(self) -> Client | None:
        with suppress(LabError):
            client = client_for(self._address)
            client.http.timeout_s = TIMEOUT_S
            return client if client.server.kind in ("ollama", "llama-server") else None
        return None

    def ask(self, body: Body) -> Rendering | None:
        """Note what kind of server and model this is, and return how it renders this request."""
        client, model = self._client, body.model or ""
        if client is None or not (body.messages or body.input or body.prompt):
            return None
        self.learnt.setdefault(body.model, Upstream(kind=client.server.kind, version=client.server.version))
        settings = ollama_settings(body) if client.server.kind == "ollama" else {}
        try:
            if client.server.kind == "ollama" and not self._stays_loaded(client, body):
                return None
            if model not in self._layouts:
                self._layouts[model] = _layout(client, model, settings)
                self._note(body, layout=self._layouts[model])
            return _rendering(client, body, settings) if self._layouts[model] else None
        except ServerGone:  # it took too long, and would hold up every later request too
            self._layouts[model] = None
            return None

    def _stays_loaded(self, client: Client, body: Body) -> bool:
        """Return whether Ollama can render with the model as it is. Otherwise, rendering would load it."""
        model = body.model or ""
        if model not in self._models:
            self._models[model] = client.model_info(model)
        info = self._models[model]
        if info and info.cloud:
            self.learnt[body.model] = Upstream(kind="hosted")
            return False
        context = client.loaded_context(model)
        if not (info and context):
            return False
        self._note(body, stepped=info.stepped)
        if info.engine != "mlx" and "num_ctx" not in (body.options or {}):
            self._note(body, context=context)
        return keep_alive_s(body.keep_alive) != 0

    def _note(self, body: Body, **facts: object) -> None:
        self.learnt[body.model] = msgspec.structs.replace(self.learnt[body.model], **facts)


def _rendering(client: Client, body: Body, settings: Json) -> Rendering | None:
    prompt = None if body.prompt else PromptReader().read(body)
    if prompt is None or prompt.continues_on_server:
        return None
    chat = prompt.as_chat("") | settings
    without_effort = {name: value for name, value in chat.items() if name != "reasoning_effort"}
    for attempt in (chat, without_effort):  # some APIs drop an effort that the native one refuses
        with suppress(Refused):
            text = client.render_text(prompt.model, attempt, None)
            return Rendering.of(text) if text else None
    return None


def _layout(client: Client, model: str, settings: Json) -> Layout | None:
    def rendered(*messages: Json, **more: object) -> str:
        with suppress(Refused):
            chat = {"messages": [_SYSTEM, _EARLY, *messages], **more, **settings}
            return client.render_text(model, chat, None) or ""
        return ""

    if not rendered():
        return None
    with_tools = rendered(_ANSWER, _LATE, tools=[_TOOL])
    with_note = rendered(_ANSWER, {"role": "system", "content": "a_note"}, _LATE)
    call = {"id": "call00001", "type": "function", "function": {"name": "a_tool", "arguments": "{}"}}
    with_thinking = rendered(
        _ANSWER | {"reasoning_content": "an_early_thought"},
        _LATE,
        _ANSWER | {"reasoning_content": "a_late_thought", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call00001", "content": "a_result"},
    )
    layout = Layout()
    if with_tools:
        at = with_tools.find("a_tool")
        if at < 0:
            layout = msgspec.structs.replace(layout, tools="dropped")
        elif at < with_tools.find("a_system_prompt"):
            layout = msgspec.structs.replace(layout, tools="first")
        elif at > with_tools.find("an_answer"):
            layout = msgspec.structs.replace(layout, tools="last turn")
    if with_note and (at := with_note.find("a_note")) < with_note.find("an_early_question"):
        layout = msgspec.structs.replace(layout, late_system="dropped" if at < 0 else "first")
    if with_thinking and "an_early_thought" not in with_thinking:
        layout = msgspec.structs.replace(
            layout, thinking="last turn" if "a_late_thought" in with_thinking else "dropped"
        )
    return layout
