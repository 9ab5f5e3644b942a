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

from labutils.clients import Json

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
class Block:
    """A message or a tool's definition. Equal blocks are one object, so long histories compare by identity."""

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
    system: tuple[Block, ...]
    tools: tuple[Block, ...]
    history: tuple[Block, ...]
    size: int
    level: str | None = None  # the effort as OpenAI's API would name it
    template_settings: Json | None = None
    forbids_tools: bool = False
    continues_on_server: bool = False  # previous_response_id: the history is not in the request
    list_name: str = "messages"
    places: tuple[int, ...] | range = ()  # of each system and history block in that list; -1 outside it

    @property
    def blocks(self) -> tuple[Block, ...]:
        """In the layout that is assumed where no server renders the prompt."""
        return self.system + self.tools + self.history

    def where(self, block: int) -> str:
        """A block's place in the request as it was sent."""
        if 0 <= (tool := block - len(self.system)) < len(self.tools):
            return f"tools[{tool}]"
        place = self.places[min(len(self.places) - 1, block if tool < 0 else block - len(self.tools))]
        return "system" if place < 0 else f"{self.list_name}[{place}]"

    def as_chat(self, nonce: str) -> Json:
        """In OpenAI's chat shape. The nonce opens the system prompt and the first tool, so no server has seen it."""
        messages: list[Json] = []
        for block in self.system + self.history:
            if not (block.role == "assistant" and messages and _awaits_calls(messages[-1], self.list_name)):
                messages.append({"role": block.role, "content": ""})
            message = messages[-1]
            message["content"] += block.text
            if block.thinking:
                message["reasoning_content"] = block.thinking
            if block.role == "tool":
                message["tool_call_id"] = block.name
            for call in block.calls:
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
    """Responses lists the reasoning, text and calls of one reply as separate items."""
    return list_name == "input" and message["role"] == "assistant"


def _text(value: Any) -> str:
    return value if isinstance(value, str) else "" if value is None else msgspec.json.encode(value).decode()


def _content(value: Any) -> str:
    """A picture or file stands as a short mark, since its bytes say nothing about its tokens."""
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
        self._blocks: dict[tuple[Any, ...], Block] = {}
        self._parsed: dict[bytes, tuple[Block, ...]] = {}
        self._parsed_bytes = 0
        self._on_server: tuple[Block, ...] = ()

    def read(self, body: Body) -> Prompt | None:
        """None for a request with no prompt, such as one that only loads a model."""
        if self._parsed_bytes > _PARSED_BYTES_KEPT:
            self._parsed, self._parsed_bytes = {}, 0
        listed = body.messages or (body.input if isinstance(body.input, list) else [])
        known = self._parsed.get
        try:
            groups = [known(raw) or self._parse(raw) for raw in map(bytes, listed)]
            tools = known(raw_tools := bytes(body.tools)) or self._parse(raw_tools, as_tools=True)
        except (AttributeError, TypeError):
            raise ValueError("a message or tool in it has no known shape") from None
        if not groups and (alone := _content(_shallow(body.input or body.prompt))):
            groups = [(self._block("user", alone),)]
        if not groups:
            return None
        blocks = tuple(chain.from_iterable(groups))
        places: tuple[int, ...] | range = range(len(blocks))
        if len(blocks) > len(groups):
            places = tuple(place for place, group in enumerate(groups) for _ in group)
        if body.messages is None:
            held = self._on_server if body.previous_response_id else ()
            self._on_server, blocks, places = held + blocks, held + blocks, (0,) * len(held) + tuple(places)
        if above := _content(_shallow(body.system or body.instructions)):
            blocks, places = (self._block("system", above), *blocks), (-1, *places)
        system = tuple(takewhile(lambda block: block.role == "system", blocks[:-1]))
        effort, level = _effort(body)
        return Prompt(
            model=body.model or "",
            effort=effort,
            system=system,
            tools=tools,
            history=blocks[len(system) :],
            size=sum(map(_SIZE, blocks)) + sum(map(_SIZE, tools)),
            level=level,
            template_settings=body.chat_template_kwargs,
            forbids_tools=body.tool_choice in ("none", {"type": "none"}),
            continues_on_server=bool(body.previous_response_id),
            list_name="messages" if body.messages else "input",
            places=places,
        )

    def _block(self, *fields: Any) -> Block:
        fields += ("", (), "")[len(fields) - 2 :]
        return self._blocks.get(fields) or self._blocks.setdefault(fields, Block(*fields))

    def _parse(self, raw: bytes, as_tools: bool = False) -> tuple[Block, ...]:
        value = _shallow(msgspec.json.decode(raw))
        self._parsed_bytes += len(raw)
        self._parsed[raw] = blocks = tuple(map(self._tool, value or ())) if as_tools else self._message(value)
        return blocks

    def _tool(self, tool: Json) -> Block:
        function = tool.get("function") or tool
        name = _text(function.get("name") or tool.get("type"))
        schema = function.get("parameters") or function.get("input_schema") or {"type": "object", "properties": {}}
        # Servers rebuild these three in their own order, and print the schema as it came.
        definition = {"name": name, "description": _text(function.get("description")), "parameters": schema}
        return self._block("definition", _text(definition), "", (), name)

    def _message(self, message: Json) -> tuple[Block, ...]:
        kind = _text(message.get("type"))
        if kind.endswith("_call"):
            return (self._block("assistant", "", "", (_call(message),)),)
        if kind.endswith("_call_output"):
            return (self._block("tool", _content(message.get("output")), "", (), _text(message.get("call_id"))),)
        if kind == "reasoning":
            return (self._block("assistant", "", _content(message.get("content") or message.get("summary"))),)
        if not isinstance(role := message.get("role", kind or None), str):
            raise TypeError
        thinking = _text(message.get("reasoning_content") or message.get("reasoning") or message.get("thinking"))
        calls, results, texts = [_call(call) for call in message.get("tool_calls") or ()], [], []
        content = message.get("content") if "role" in message else message
        parts: list[Any] = content if isinstance(content, list) else [content]
        for part in parts:
            kind = _text(part.get("type")) if isinstance(part, dict) else ""
            if kind == "tool_result":
                results.append(
                    self._block("tool", _content(part.get("content")), "", (), _text(part.get("tool_use_id")))
                )
            elif kind == "tool_use":
                calls.append(_call(part))
            elif kind == "thinking":
                thinking += _content(part.get("thinking"))
            else:
                texts.append(part)
        text = _content(texts + [{"type": "image", "data": image} for image in message.get("images") or ()])
        if results and not text:
            return tuple(results)
        answers = _text(message.get("tool_call_id"))
        return (*results, self._block(_ROLES.get(role, role), text, thinking, tuple(calls), answers))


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
