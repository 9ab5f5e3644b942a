"""Asks a local server how it lays out a prompt, without touching its cache."""

from contextlib import suppress

import msgspec

from labutils.clients.address import Address
from labutils.clients.base import Client
from labutils.clients.detect import client_for
from labutils.clients.usage import Json
from labutils.common.errors import LabError, Refused
from labutils.traffic.record.request_settings import Body, keep_alive_s, ollama_settings
from labutils.traffic.record.upstream import Layout, Upstream

TIMEOUT_S = 2
_TOOL = {"type": "function", "function": {"name": "a_tool", "description": "", "parameters": {}}}
_SYSTEM = {"role": "system", "content": "a_system_prompt"}
_EARLY = {"role": "user", "content": "an_early_question"}
_ANSWER = {"role": "assistant", "content": "an_answer"}
_LATE = {"role": "user", "content": "a_late_question"}


def ask_upstream(address: Address, body: Body) -> Upstream | None:
    """Ask Ollama or llama-server about the model that has just answered this request.

    The server only renders our few tiny chats, and reads none. They carry the request's own load options, so the
    model stays loaded and its cache stays as it is.
    """
    try:
        client = client_for(Address(address.url.removesuffix("/v1")))
    except LabError:
        return None
    if client.server.kind not in ("ollama", "llama-server"):
        return None
    client.http.timeout_s = TIMEOUT_S
    found, model = Upstream(kind=client.server.kind, version=client.server.version), body.model or ""
    with suppress(LabError):
        if client.server.kind == "llama-server":
            return msgspec.structs.replace(found, layout=_layout(client, model, {}))
        info, context = client.model_info(model), client.loaded_context(model)
        if info and info.cloud:
            return Upstream(kind="hosted")
        if info and context and keep_alive_s(body.keep_alive) != 0:  # or rendering would load the model
            layout = _layout(client, model, ollama_settings(body))
            is_limit = info.engine != "mlx" and "num_ctx" not in (body.options or {})
            return msgspec.structs.replace(
                found, context=context if is_limit else None, stepped=info.stepped, layout=layout
            )
    return found


def _layout(client: Client, model: str, settings: Json) -> Layout | None:
    def rendered(*messages: Json, **more: object) -> str:
        with suppress(Refused):
            found = client.render(model, {"messages": [_SYSTEM, _EARLY, *messages], **more, **settings}, None)
            return found.text if found else ""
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
