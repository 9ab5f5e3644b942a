"""A request's body, and those of its settings that bear on the cache."""

import math
import re
from typing import Any

import msgspec
from msgspec import Raw

from labutils.clients.usage import Json

MAX_NESTING = 100
TOO_DEEP = f"it is nested deeper than the limit of {MAX_NESTING}"
LOAD_OPTIONS = ("num_ctx", "num_batch", "num_gpu", "main_gpu", "use_mmap", "num_thread", "draft_num_predict")


class Body(msgspec.Struct):
    """The fields of a request that bear on the cache. Its long parts are parsed only when they are new."""

    model: str | None = None
    messages: list[Raw] | None = None
    input: list[Raw] | str | None = None
    prompt: Any = None
    system: Any = None
    instructions: Any = None
    tools: Raw = Raw(b"null")
    tool_choice: Any = None
    previous_response_id: Any = None
    context: Raw = Raw(b"null")  # the tokens of an earlier exchange, with which /api/generate goes on
    reasoning_effort: Any = None
    reasoning: Any = None
    output_config: Any = None
    think: Any = None
    thinking: Any = None
    enable_thinking: Any = None
    chat_template_kwargs: Json | None = None
    options: Json | None = None
    shift: Any = None
    keep_alive: Any = None
    response_format: Any = None
    text: Any = None
    prompt_cache_key: Any = None
    cache_salt: Any = None
    cache_prompt: Any = None
    cache_control: Any = None


def is_native(path: str | None) -> bool:
    return (path or "").partition("?")[0].endswith(("/api/chat", "/api/generate"))


def as_ollama_reads(body: Body, path: str | None) -> Body:
    """Return the body without the settings that Ollama ignores outside its native API."""
    if path is None or is_native(path):
        return body
    return msgspec.structs.replace(body, options=None, shift=None, keep_alive=None)


def continues_on_server(body: Body) -> bool:
    return bool(body.previous_response_id or (body.prompt and re.match(rb"\[\s*\d", body.context)))


def load_options(body: Body) -> tuple[tuple[str, Any], ...]:
    """Return the options that Ollama loads a model with. If one changes, it loads the model again."""
    given = body.options or {}
    return tuple((name, given[name]) for name in LOAD_OPTIONS if given.get(name) is not None) if given else ()


def cache_options(body: Body) -> dict[str, str]:
    """Return, as JSON, each option outside the prompt that some server takes into account when it looks for a hit."""
    given = dict(load_options(body)) | {
        "shift": body.shift,
        "response_format": body.response_format or (body.text.get("format") if isinstance(body.text, dict) else None),
        "prompt_cache_key": body.prompt_cache_key,
        "cache_salt": body.cache_salt,
        "cache_prompt": False if body.cache_prompt is False else None,
        "tool_choice": None if body.tool_choice in ("auto", {"type": "auto"}) else body.tool_choice,
    }
    return {name: msgspec.json.encode(value).decode() for name, value in given.items() if value is not None}


def ollama_settings(body: Body) -> Json:
    """Return the fields with which another request finds the model loaded as this one left it."""
    settings = {"options": dict(load_options(body)) or None, "shift": body.shift, "keep_alive": body.keep_alive}
    return {name: value for name, value in settings.items() if value is not None}


def keep_alive_s(keep_alive: object) -> float | None:
    """Return the seconds for which Ollama is asked to keep the model, given a number or a text such as "1h30m"."""
    pieces = re.findall(r"(\d+(?:\.\d+)?)(ms|[smh]?)", str(keep_alive))
    if str(keep_alive).startswith("-"):
        return math.inf
    unit_s = {"ms": 0.001, "": 1, "s": 1, "m": 60, "h": 3600}
    return sum(float(number) * unit_s[unit] for number, unit in pieces) if pieces else None


def effort_of(body: Body) -> tuple[str, str | None]:
    """Return every setting for thinking as one text, and the effort as OpenAI's API would name it."""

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
    given = [shallow(value) for value in levels + switches if value is not None]
    level = next(
        ("none" if value is False else value for value in levels if value is False or isinstance(value, str)), None
    )
    return msgspec.json.encode(given, order="sorted").decode()[1:-1], level


def shallow(value: Any, room: int = MAX_NESTING) -> Any:
    if isinstance(value, dict | list):
        if not room:
            raise ValueError(TOO_DEEP)
        for inner in value.values() if isinstance(value, dict) else value:
            shallow(inner, room - 1)
    return value
