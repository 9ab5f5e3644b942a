"""One form for the requests of Ollama, OpenAI chat, OpenAI Responses and Anthropic Messages.

It keeps what a template would print, and drops the rest: cache markers, key order, string against parts.
"""

import re
import zlib
from dataclasses import dataclass, field
from itertools import chain, takewhile
from operator import attrgetter, eq
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw

from labutils.clients.usage import Json
from labutils.traffic.record.request_settings import (
    Body,
    cache_options,
    continues_on_server,
    effort_of,
    ollama_settings,
    shallow,
)

FRAME_BYTES = 16  # a template's wrapping of one message or tool: about four tokens
_PARSED_BYTES_KEPT = 32_000_000
_ROLES = {"developer": "system", "function": "tool"}
_BILLING = "x-anthropic-billing-header:"
_MARKER = b'"cache_control"'
_AN_HOUR = re.compile(rb'"ttl": ?"1h"')
_SIZE = attrgetter("size")


class Call(NamedTuple):
    id: str
    name: str
    arguments: str


@dataclass(eq=False, slots=True)
class Part:
    """A message or a tool's definition. Equal parts are one object, so long histories compare by identity."""

    role: str  # system, user, assistant, tool (a result) or definition
    text: str
    thinking: str = ""
    calls: tuple[Call, ...] = ()
    name: str = ""  # of the tool that it defines, or the id of the call that it answers
    kind: str = ""  # "billing" or "deferred", which some providers leave out of the cached prompt
    bare: "Part | None" = None  # the same message without its thinking, if it has any
    size: int = field(init=False)  # in bytes

    def __post_init__(self) -> None:
        self.size = FRAME_BYTES + len(self.printed.encode())

    @property
    def printed(self) -> str:
        return "".join([self.thinking, self.text, *chain.from_iterable(self.calls)])


class Markers(NamedTuple):
    """Where a request has Anthropic's `cache_control`. Places count the blocks of its messages, from 0."""

    blocks: int
    places: tuple[int, ...]  # -1 for one in the system prompt or the tools
    last_an_hour: bool


@dataclass(eq=False, slots=True)
class Prompt:
    model: str
    effort: str  # every setting that a template may print, as text
    system: tuple[Part, ...]
    tools: tuple[Part, ...]
    history: tuple[Part, ...]
    size: int
    level: str | None = None  # the effort as OpenAI's API would name it
    template_settings: Json | None = None
    forbids_tools: bool = False
    continues_on_server: bool = False  # previous_response_id: the history is not in the request
    list_name: str = "messages"
    places: tuple[int, ...] | range = ()  # of each system and history part in that list; -1 outside it
    options: dict[str, str] = field(default_factory=dict)
    ollama_settings: Json = field(default_factory=dict)
    markers: Markers | None = None  # read only for Claude models and Anthropic's API

    @property
    def parts(self) -> tuple[Part, ...]:
        """In the layout that is assumed where no server renders the prompt."""
        return self.system + self.tools + self.history

    def where(self, part: int) -> str:
        """Return a part's place in the request as it was sent."""
        tool = part - len(self.system)
        if 0 <= tool < len(self.tools):
            return f"tools[{tool}]"
        place = self.places[min(len(self.places) - 1, part if tool < 0 else part - len(self.tools))]
        return "system" if place < 0 else f"{self.list_name}[{place}]"

    def as_chat(self, nonce: str) -> Json:
        """Return the request in OpenAI's chat shape.

        The nonce opens the system prompt and the first tool, so that no server has seen it.
        """
        messages: list[Json] = []
        previous = None
        for part in self.system + self.history:
            awaits_calls = part.role == "assistant" and messages and _awaits_calls(messages[-1], self.list_name)
            if not (awaits_calls or (previous and previous.kind == "billing")):
                messages.append({"role": part.role, "content": ""})
            previous = part
            message = messages[-1]
            message["content"] += part.text
            if part.thinking:
                message["reasoning_content"] = part.thinking
            if part.role == "tool":
                message["tool_call_id"] = part.name
            for call in part.calls:
                function = {"name": call.name, "arguments": call.arguments or "{}"}
                message.setdefault("tool_calls", []).append({"id": call.id, "type": "function", "function": function})
        messages[0]["content"] = f"{nonce} {messages[0]['content']}"
        tools = [{"type": "function", "function": msgspec.json.decode(tool.text)} for tool in self.tools]
        for tool in tools[:1]:
            tool["function"]["description"] = f"{nonce} {tool['function']['description']}"
        request: Json = {"messages": messages, "tools": tools, "reasoning_effort": self.level}
        request["chat_template_kwargs"] = self.template_settings
        return {name: value for name, value in request.items() if value}


def _awaits_calls(message: Json, list_name: str) -> bool:
    """Return whether the next item belongs to this reply. Responses lists its reasoning, text and calls apart."""
    return list_name == "input" and message["role"] == "assistant"


def _text(value: Any) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def _content(value: Any) -> str:
    """Return content as text. A picture or file becomes a short mark, since its bytes say nothing about its tokens."""
    if isinstance(value, list):
        return "".join(map(_content, value))
    if not isinstance(value, dict):
        return _text(value)
    if isinstance(value.get("text"), str):
        return value["text"]
    data = {name: part for name, part in value.items() if name != "cache_control"}
    return f"[{value.get('type', 'attachment')} {zlib.crc32(msgspec.json.encode(data, order='sorted')):08x}]"


def _call(call: Json) -> Call:
    function = call.get("function") or call
    arguments = function.get("arguments", function.get("input", function.get("action")))
    return Call(_text(call.get("call_id") or call.get("id")), _text(function.get("name")), _text(arguments))


def _markers_in(raw: bytes) -> Markers:
    message = msgspec.json.decode(raw)
    content = message.get("content")
    blocks = [*(content if isinstance(content, list) else [content]), *(message.get("tool_calls") or ())]
    places = [at for at, block in enumerate(blocks) if _MARKER in raw and _MARKER in msgspec.json.encode(block)]
    if "cache_control" in message:
        places.append(len(blocks) - 1)
    return Markers(len(blocks), tuple(places), bool(places and _AN_HOUR.search(raw)))


class PromptReader:
    """Reads the requests of one recording, parsing each message once however often it is sent."""

    def __init__(self) -> None:
        self._parts: dict[tuple[Any, ...], Part] = {}
        self._parsed: dict[bytes, tuple[Part, ...]] = {}
        self._marked: dict[bytes, Markers] = {}
        self._last: tuple[list[Raw], list[bytes], list[tuple[Part, ...]]] = [], [], []
        self._parsed_bytes = 0
        self._on_server: tuple[Part, ...] = ()

    def read(self, body: Body) -> Prompt | None:
        """Return the prompt, or None for a request with none, such as one that only loads a model."""
        if self._parsed_bytes > _PARSED_BYTES_KEPT:
            self._parsed, self._marked, self._parsed_bytes = {}, {}, 0
        listed = body.messages or (body.input if isinstance(body.input, list) else [])
        try:
            raws, groups = self._messages(listed)
            raw_tools = bytes(body.tools)
            tools = self._parsed.get(raw_tools) or self._parse(raw_tools, as_tools=True)
        except (AttributeError, TypeError):
            raise ValueError("a message or tool in it has no known shape") from None
        if not groups and (alone := _content(shallow(body.input or body.prompt))):
            groups = [(self._part("user", alone),)]
        if not groups:
            return None
        parts = tuple(chain.from_iterable(groups))
        places: tuple[int, ...] | range = range(len(parts))
        if len(parts) > len(groups):
            places = tuple(place for place, group in enumerate(groups) for _ in group)
        if body.messages is None:
            held = self._on_server if continues_on_server(body) else ()
            self._on_server, parts, places = held + parts, held + parts, (0,) * len(held) + tuple(places)
        if above := self._system(shallow(body.system or body.instructions)):
            parts, places = above + parts, (-1,) * len(above) + tuple(places)
        system = tuple(takewhile(lambda part: part.role == "system", parts[:-1]))
        model = body.model or ""
        effort, level = effort_of(body)
        return Prompt(
            model=model,
            effort=effort,
            system=system,
            tools=tools,
            history=parts[len(system) :],
            size=sum(map(_SIZE, parts)) + sum(map(_SIZE, tools)),
            level=level,
            template_settings=body.chat_template_kwargs,
            forbids_tools=body.tool_choice in ("none", {"type": "none"}),
            continues_on_server=continues_on_server(body),
            list_name="messages" if body.messages else "input",
            places=places,
            options=cache_options(body),
            ollama_settings=ollama_settings(body),
            markers=self._markers(body, raws, raw_tools) if body.system or "claude" in model.lower() else None,
        )

    def _messages(self, listed: list[Raw]) -> tuple[list[bytes], list[tuple[Part, ...]]]:
        """Return each message's bytes and parts. Comparing with the last request is far quicker than a look-up."""
        last_listed, last_raws, last_groups = self._last
        same = len(list(takewhile(bool, map(eq, listed, last_listed))))
        added = list(map(bytes, listed[same:]))
        raws = last_raws[:same] + added
        groups = last_groups[:same] + [self._parsed.get(raw) or self._parse(raw) for raw in added]
        self._last = listed, raws, groups
        return raws, groups

    def _system(self, given: Any) -> tuple[Part, ...]:
        blocks = given if isinstance(given, list) else [given]
        parts: tuple[Part, ...] = ()
        if blocks and (first := _content(blocks[0])).startswith(_BILLING) and len(first) < 500:
            parts, blocks = (self._part("system", first, kind="billing"),), blocks[1:]
        return (*parts, self._part("system", text)) if (text := _content(blocks)) else parts

    def _markers(self, body: Body, raws: list[bytes], raw_tools: bytes) -> Markers:
        above = msgspec.json.encode(body.system) + raw_tools
        blocks, places, last_an_hour = 0, [-1] if _MARKER in above else [], bool(_AN_HOUR.search(above))
        for raw in raws:
            own = self._marked.get(raw) or self._marked.setdefault(raw, _markers_in(raw))
            places += [blocks + place for place in own.places]
            blocks, last_an_hour = blocks + own.blocks, last_an_hour or own.last_an_hour
        if body.cache_control:  # it stands for a marker on the last block
            places.append(blocks - 1)
            last_an_hour |= bool(_AN_HOUR.search(msgspec.json.encode(body.cache_control)))
        return Markers(blocks, tuple(places), last_an_hour)

    def _part(
        self, role: str, text: str, thinking: str = "", calls: tuple[Call, ...] = (), name: str = "", kind: str = ""
    ) -> Part:
        fields = role, text, thinking, calls, name, kind
        if fields not in self._parts:
            bare = self._part(role, text, "", calls, name) if thinking else None
            self._parts[fields] = Part(*fields, bare)
        return self._parts[fields]

    def _parse(self, raw: bytes, as_tools: bool = False) -> tuple[Part, ...]:
        value = shallow(msgspec.json.decode(raw))
        self._parsed_bytes += len(raw)
        self._parsed[raw] = parts = tuple(map(self._tool, value or ())) if as_tools else self._message(value)
        return parts

    def _tool(self, tool: Json) -> Part:
        function = tool.get("function") or tool
        name = _text(function.get("name") or tool.get("type"))
        schema = function.get("parameters") or function.get("input_schema") or {"type": "object", "properties": {}}
        # Servers rebuild these three in their own order, and print the schema as it came.
        definition = {"name": name, "description": _text(function.get("description")), "parameters": schema}
        return self._part(
            "definition", _text(definition), name=name, kind="deferred" if tool.get("defer_loading") else ""
        )

    def _message(self, message: Json) -> tuple[Part, ...]:
        kind = _text(message.get("type"))
        if kind.endswith("_call"):
            return (self._part("assistant", "", calls=(_call(message),)),)
        if kind.endswith("_call_output"):
            return (self._part("tool", _content(message.get("output")), name=_text(message.get("call_id"))),)
        if kind == "reasoning":
            thought = _content(message.get("content") or message.get("summary")) or _content(message)
            return (self._part("assistant", "", thought),)
        role = message.get("role", kind or None)
        if not isinstance(role, str):
            raise TypeError
        thinking = _text(message.get("reasoning_content") or message.get("reasoning") or message.get("thinking"))
        calls, results, texts = [_call(call) for call in message.get("tool_calls") or ()], [], []
        content = message.get("content") if "role" in message else message
        pieces: list[Any] = content if isinstance(content, list) else [content]
        for piece in pieces:
            kind = _text(piece.get("type")) if isinstance(piece, dict) else ""
            if kind == "tool_result":
                results.append(self._part("tool", _content(piece.get("content")), name=_text(piece.get("tool_use_id"))))
            elif kind == "tool_use":
                calls.append(_call(piece))
            elif kind in ("thinking", "redacted_thinking"):
                thinking += _content(piece.get("thinking", piece))
            else:
                texts.append(piece)
        text = _content(texts + [{"type": "image", "data": image} for image in message.get("images") or ()])
        if results and not text:
            return tuple(results)
        answers = _text(message.get("tool_call_id"))
        return (*results, self._part(_ROLES.get(role, role), text, thinking, tuple(calls), answers))
