"""What a reply says about its own cost, in any server's spelling."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import msgspec

Fields = dict[str, float | None]

_PROMPT = ["prompt_eval_count", "usage.prompt_tokens", "usage.input_tokens"]
_OUTPUT = ["eval_count", "usage.completion_tokens", "usage.output_tokens"]
CACHED_FIELDS = [
    "prompt_eval_cached_count",
    "usage.prompt_cache_hit_tokens",
    "usage.prompt_tokens_details.cached_tokens",
    "usage.input_tokens_details.cached_tokens",
    "usage.cache_read_input_tokens",
    "timings.cache_n",
]
# Where a server's `prompt_tokens` or `input_tokens` is missing, or leaves the cached part out.
_LLAMA_PARTS = ["timings.prompt_n", "timings.cache_n"]
_ANTHROPIC_PARTS = ["usage.cache_read_input_tokens", "usage.cache_creation_input_tokens"]


class Reply(msgspec.Struct, kw_only=True, omit_defaults=True):
    """One answer from any server. None always means that the server did not say."""

    prompt_tokens: int | None = None  # cached ones included
    cached_tokens: int | None = None
    output_tokens: int | None = None
    prefill_s: float | None = None  # the server's own timer
    load_s: float | None = None
    wait_s: float  # the caller's clock, to the first token
    total_s: float  # the caller's clock, to the end
    fields: Fields = {}  # every number in the reply, under the server's own names

    @property
    def seconds(self) -> float:
        """The prefill time or, with no timer, the wait."""
        return self.prefill_s or self.wait_s


def record_texts(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """The JSON lines or server-sent events in a stream, each as soon as it is whole."""
    pending = b""
    for chunk in chain(chunks, [b"\n"]):
        *lines, pending = (pending + chunk).split(b"\n")
        for line in map(bytes.strip, lines):
            if line.startswith((b"{", b"data:")) and not line.endswith(b"[DONE]"):
                yield line.removeprefix(b"data:")


def has_output(record: dict[str, Any]) -> bool:
    """Openings, role chunks and keep-alives come before the prompt has been read."""
    if kind := record.get("type"):
        return kind.endswith("delta")
    choice = (record.get("choices") or [{}])[0]
    said = record.get("message") or choice.get("delta") or {"text": record.get("response") or choice.get("text")}
    return any(value for name, value in said.items() if name != "role")


def numeric_fields(record: dict[str, Any], prefix: str = "") -> Fields:
    """Numbers and nulls by dotted name. Text is left out: it holds ids, paths and output."""
    fields: Fields = {}
    for name, value in record.items():
        if isinstance(value, dict):
            fields |= numeric_fields(value, f"{prefix}{name}.")
        elif name != "created" and (type(value) in (int, float) or (value is None and (prefix or "count" in name))):
            fields[prefix + name] = value
    return fields


def read_reply(fields: Fields, wait_s: float, total_s: float) -> Reply:
    def count(names: list[str]) -> int | None:
        return next((int(value) for name in names if (value := fields.get(name)) is not None), None)

    def seconds(name: str, per_second: float) -> float | None:
        return value / per_second if (value := fields.get(name)) else None

    prompt_tokens = count(_PROMPT)
    if prompt_tokens is None and "timings.prompt_n" in fields:
        prompt_tokens = sum(count([part]) or 0 for part in _LLAMA_PARTS)
    elif prompt_tokens is not None and "usage.prompt_tokens" not in fields:
        prompt_tokens += sum(count([part]) or 0 for part in _ANTHROPIC_PARTS)
    return Reply(
        prompt_tokens=prompt_tokens,
        cached_tokens=count(CACHED_FIELDS),
        output_tokens=count(_OUTPUT),
        prefill_s=seconds("prompt_eval_duration", 1e9) or seconds("timings.prompt_ms", 1e3),
        load_s=seconds("load_duration", 1e9),
        wait_s=wait_s,
        total_s=total_s,
        fields=fields,
    )


def count_is_null(reply: Reply) -> bool:
    """The reply has a place for the cached count and leaves it empty, as SGLang does on a miss."""
    places = [*CACHED_FIELDS, "usage.prompt_tokens_details"]
    return reply.cached_tokens is None and any(name in reply.fields for name in places)
