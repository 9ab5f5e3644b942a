"""One form for the requests of Ollama, OpenAI chat, OpenAI Responses and Anthropic Messages.

It keeps what a template would print, and drops the rest: cache markers, key order, string against parts.
"""

import zlib
from dataclasses import dataclass, field
from itertools import chain, takewhile
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw

from labutils.clients.usage import Json

MAX_NESTING = 100
TOO_DEEP = f"it is nested deeper than the limit of {MAX_NESTING}"
FRAME_BYTES = 16  # a template's wrapping of one message or tool: about four tokens
_PARSED_BYTES_KEPT = 32_000_000
_ROLES = {"developer": "system", "function": "tool"}
_SIZE = attrgetter("size")


class Body(msgspec.Struct):
    """The fields of a request that reach the prompt. Its long parts are parsed only when they are new."""

    model: str | None = None
    messages: list[Raw] | None = None
    input: list[Raw] | str | None = None
    prompt: Any = None
    system: Any = None
    instructions: Any = None
    tools: Raw = Raw(b"null")
    tool_choice: Any = None
    previous_response_id: Any = None
    reasoning_effort: Any = None
    reasoning: Any = None
    output_config: Any = None
    think: Any = None
    thinking: Any = None
    enable_thinking: Any = None
    chat_template_kwargs: Json | None = None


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
    size: int = field(init=False)  # in bytes

    def __post_init__(self) -> None:
        self.size = FRAME_BYTES + len(self.printed.encode())

    @property
    def printed(self) -> str:
        return "".join([self.thinking, self.text, *chain.from_iterable(self.calls)])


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
        for part in self.system + self.history:
            if not (part.role == "assistant" and messages and _awaits_calls(messages[-1], self.list_name)):
                messages.append({"role": part.role, "content": ""})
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


def _shallow(value: Any, room: int = MAX_NESTING) -> Any:
    if isinstance(value, dict | list):
        if not room:
            raise ValueError(TOO_DEEP)
        for inner in value.values() if isinstance(value, dict) else value:
            _shallow(inner, room - 1)
    return value


def _call(call: Json) -> Call:
    function = call.get("function") or call
    arguments = function.get("arguments", function.get("input", function.get("action")))
    return Call(_text(call.get("call_id") or call.get("id")), _text(function.get("name")), _text(arguments))


class PromptReader:
    """Reads the requests of one recording, parsing each message once however often it is sent."""

    def __init__(self) -> None:
        self._parts: dict[tuple[Any, ...], Part] = {}
        self._parsed: dict[bytes, tuple[Part, ...]] = {}
        self._parsed_bytes = 0
        self._on_server: tuple[Part, ...] = ()

    def read(self, body: Body) -> Prompt | None:
        """Return the prompt, or None for a request with none, such as one that only loads a model."""
        if self._parsed_bytes > _PARSED_BYTES_KEPT:
            self._parsed, self._parsed_bytes = {}, 0
        listed = body.messages or (body.input if isinstance(body.input, list) else [])
        known = self._parsed.get
        try:
            groups = [known(raw) or self._parse(raw) for raw in map(bytes, listed)]
            raw_tools = bytes(body.tools)
            tools = known(raw_tools) or self._parse(raw_tools, as_tools=True)
        except (AttributeError, TypeError):
            raise ValueError("a message or tool in it has no known shape") from None
        if not groups and (alone := _content(_shallow(body.input or body.prompt))):
            groups = [(self._part("user", alone),)]
        if not groups:
            return None
        parts = tuple(chain.from_iterable(groups))
        places: tuple[int, ...] | range = range(len(parts))
        if len(parts) > len(groups):
            places = tuple(place for place, group in enumerate(groups) for _ in group)
        if body.messages is None:
            held = self._on_server if body.previous_response_id else ()
            self._on_server, parts, places = held + parts, held + parts, (0,) * len(held) + tuple(places)
        if above := _content(_shallow(body.system or body.instructions)):
            parts, places = (self._part("system", above), *parts), (-1, *places)
        system = tuple(takewhile(lambda part: part.role == "system", parts[:-1]))
        effort, level = _effort(body)
        return Prompt(
            model=body.model or "",
            effort=effort,
            system=system,
            tools=tools,
            history=parts[len(system) :],
            size=sum(map(_SIZE, parts)) + sum(map(_SIZE, tools)),
            level=level,
            template_settings=body.chat_template_kwargs,
            forbids_tools=body.tool_choice in ("none", {"type": "none"}),
            continues_on_server=bool(body.previous_response_id),
            list_name="messages" if body.messages else "input",
            places=places,
        )

    def _part(self, role: str, text: str, thinking: str = "", calls: tuple[Call, ...] = (), name: str = "") -> Part:
        fields = role, text, thinking, calls, name
        return self._parts.get(fields) or self._parts.setdefault(fields, Part(*fields))

    def _parse(self, raw: bytes, as_tools: bool = False) -> tuple[Part, ...]:
        value = _shallow(msgspec.json.decode(raw))
        self._parsed_bytes += len(raw)
        self._parsed[raw] = parts = tuple(map(self._tool, value or ())) if as_tools else self._message(value)
        return parts

    def _tool(self, tool: Json) -> Part:
        function = tool.get("function") or tool
        name = _text(function.get("name") or tool.get("type"))
        schema = function.get("parameters") or function.get("input_schema") or {"type": "object", "properties": {}}
        # Servers rebuild these three in their own order, and print the schema as it came.
        definition = {"name": name, "description": _text(function.get("description")), "parameters": schema}
        return self._part("definition", _text(definition), name=name)

    def _message(self, message: Json) -> tuple[Part, ...]:
        kind = _text(message.get("type"))
        if kind.endswith("_call"):
            return (self._part("assistant", "", calls=(_call(message),)),)
        if kind.endswith("_call_output"):
            return (self._part("tool", _content(message.get("output")), name=_text(message.get("call_id"))),)
        if kind == "reasoning":
            return (self._part("assistant", "", _content(message.get("content") or message.get("summary"))),)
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
            elif kind == "thinking":
                thinking += _content(piece.get("thinking"))
            else:
                texts.append(piece)
        text = _content(texts + [{"type": "image", "data": image} for image in message.get("images") or ()])
        if results and not text:
            return tuple(results)
        answers = _text(message.get("tool_call_id"))
        return (*results, self._part(_ROLES.get(role, role), text, thinking, tuple(calls), answers))


def _effort(body: Body) -> tuple[str, str | None]:
    def inside(value: Any, *names: str) -> list[Any]:
        return [value.get(name) for name in names] if isinstance(value, dict) else [value]

    levels = [
        body.reasoning_effort,
        *inside(body.reasoning, "effort"),
        *inside(body.output_config, "effort"),
        body.think,
    ]
    switches = [
        *inside(body.thinking, "type", "budget_tokens"),
        body.enable_thinking,
        body.chat_template_kwargs or None,
    ]
    given = [_shallow(value) for value in levels + switches if value is not None]
    level = next(
        ("none" if value is False else value for value in levels if value is False or isinstance(value, str)), None
    )
    return msgspec.json.encode(given, order="sorted").decode()[1:-1], level
