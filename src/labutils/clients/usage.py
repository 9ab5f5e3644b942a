"""What a reply says about its own cost, in any server's spelling."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from labutils.runs.server_facts import CACHED_FIELDS, Fields, Reply

Json = dict[str, Any]

_PROMPT = ["prompt_eval_count", "usage.prompt_tokens", "usage.input_tokens"]
_OUTPUT = ["eval_count", "usage.completion_tokens", "usage.output_tokens"]
# Where a server's `prompt_tokens` or `input_tokens` is missing, or leaves the cached part out.
_LLAMA_PARTS = ["timings.prompt_n", "timings.cache_n"]
_ANTHROPIC_PARTS = ["usage.cache_read_input_tokens", "usage.cache_creation_input_tokens"]
_OUTCOME_FIELDS = ("type", "object", "status", "finish_reason", "stop_reason", "done_reason")
_FAILURES = (
    "error",
    "failed",
    "cancelled",
    "response.error",
    "response.failed",
    "abort",
    "network_error",
    "insufficient_system_resource",
)


def record_texts(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Yield the JSON lines or server-sent events in a stream, each as soon as it is whole."""
    pending = b""
    for chunk in chain(chunks, [b"\n"]):
        *lines, pending = (pending + chunk).split(b"\n")
        for line in map(bytes.strip, lines):
            if line.startswith((b"{", b"data:")) and not line.endswith(b"[DONE]"):
                yield line.removeprefix(b"data:")


def has_output(record: dict[str, Any]) -> bool:
    """Return whether a record holds output. Openings and keep-alives, which come before the prefill ends, do not."""
    if kind := record.get("type"):
        return kind.endswith("delta")
    choice = (record.get("choices") or [{}])[0]
    said = record.get("message") or choice.get("delta") or {"text": record.get("response") or choice.get("text")}
    return isinstance(said, dict) and any(value for name, value in said.items() if name != "role")


def reports_failure(record: Json) -> bool:
    """Return whether a record says that its reply failed. Each API and gateway has its own place and word for that."""
    response, choices = record.get("response"), record.get("choices")
    inner = [response, record.get("delta"), *(choices if isinstance(choices, list) else ())]
    return any(
        part.get("error") or any(part.get(name) in _FAILURES for name in _OUTCOME_FIELDS)
        for part in [record, *inner]
        if isinstance(part, dict)
    )


def numeric_fields(record: dict[str, Any], prefix: str = "") -> Fields:
    """Return a record's numbers and nulls by dotted name. Text is left out: it holds ids, paths and output."""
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
