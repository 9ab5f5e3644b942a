"""Recordings of a made-up server that reports what it reused."""

import json

from labutils.traffic.audit.auditor import audit
from labutils.traffic.audit.findings.summary import summary_lines
from support import talks

ALL_CLEAR = "Nothing broke the cache"


def tokens_in(request):
    return len(json.dumps([request["messages"], request.get("tools")])) // 4


def recorded(file, sent, api="chat", server=None, missed=(), pause_before=None, reply=None):
    """A server that holds every prompt, but for those of the `missed` requests, and reads 500 tokens a second."""
    held, now, lines = [], 0, []
    for index, request in enumerate(sent):
        path, body = talks.APIS[api](request)
        earlier = [old for old in held if old["messages"] == request["messages"][: len(old["messages"])]]
        tokens, cached = tokens_in(request), 0 if index in missed else max(map(tokens_in, earlier), default=0)
        seconds = 0.02 + (tokens - cached) / 500
        counts = {"prompt_tokens": tokens, "cached_tokens": cached, "wait_s": seconds, "total_s": seconds + 1}
        counts["output_tokens"] = 25
        now += 900 if index == pause_before else 20
        counts = reply(index, counts) if reply else counts
        lines.append({"ts": now, "path": path, "server": server, "reply": counts, "request": body})
        held.append(request)
    file.write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    return audit([file])


def without_count(index, reply):
    return reply | {"cached_tokens": None}


def said(found):
    return "\n".join(summary_lines(found))
