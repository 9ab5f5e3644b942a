"""The usage and timings of a reply that passed through the recorder, streamed or not, in any of the four APIs."""

import re
from collections.abc import Iterator
from contextlib import suppress

import msgspec

from labutils.clients.usage import Json, has_output, numeric_fields, read_reply, record_texts, reports_failure
from labutils.runs.server_facts import Fields, Reply

Chunks = list[tuple[float, bytes]]  # seconds since the request, and what arrived then

LAST_RECORD = re.compile(
    rb'^data: ?\[DONE\]|"done_reason":|"type": ?"(message_stop|response\.completed)"', re.MULTILINE
)
_MAY_FAIL = re.compile(rb'error"|failed"|"abort|"insufficient_|"cancelled"')
_ERROR_EVENT = re.compile(rb"^(event: ?error\s*$|error: ?\{)", re.MULTILINE)
_COUNTS = re.compile(rb'"usage": ?\{|eval_count"|"timings"')
_ENDING = re.compile(rb'"finish_reason": ?"|"done": ?true|"type": ?"response\.incomplete"')
_KEPT = re.compile(r"(usage|timings)\.|\w+_(count|duration)$")


def _record(text: bytes) -> Json:
    with suppress(ValueError):
        return msgspec.json.decode(text, type=Json)
    return {}


def ends_in_failure(reply: bytes) -> bool:
    """Return whether a reply with status 200 holds an error, or is a stream that stops before its last record."""
    if whole := _record(reply):
        return reports_failure(whole) or whole.get("done") is False
    records = list(record_texts([reply]))
    if _ERROR_EVENT.search(reply) or any(reports_failure(_record(text)) for text in records if _MAY_FAIL.search(text)):
        return True
    return bool(records) and not (LAST_RECORD.search(reply) or _ENDING.search(reply))


def read_chunks(chunks: Chunks) -> Reply:
    """Return the reply's counts and times. `wait_s` equals `total_s` where nothing was streamed."""
    total_s, wait_s = chunks[-1][0], None
    whole = _record(b"".join(chunk for _, chunk in chunks))
    records = [whole] if whole else []
    arrivals: list[float] = []  # of the chunks taken so far

    def taken() -> Iterator[bytes]:
        for arrived_s, chunk in chunks:
            arrivals.append(arrived_s)
            yield chunk

    for line in () if whole else record_texts(taken()):
        if wait_s is None and has_output(_record(line)):
            wait_s = arrivals[-1]
        if _COUNTS.search(line):
            records.append(_record(line))
    fields: Fields = {}
    for record in records:
        # Anthropic's opening event and Responses' closing one wrap the reply.
        inner = record.get("response" if "response" in record else "message") if record.get("type") else None
        found = numeric_fields(inner if isinstance(inner, dict) else record)
        fields |= {
            name: value
            for name, value in found.items()
            if _KEPT.match(name) and (value is not None or name not in fields)
        }
    return read_reply(fields, total_s if wait_s is None else wait_s, total_s)
