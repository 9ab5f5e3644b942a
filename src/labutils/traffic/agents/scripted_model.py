"""An OpenAI-style model that follows a script: for each user turn, some tool calls and then a sentence."""

import json
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler
from itertools import count
from socketserver import ThreadingTCPServer

from labutils.clients.usage import Json
from labutils.traffic.agents.description import Call

CHILD_TASK = "[lab child] Read one file and report on it."
# OpenCode 2 rejects a summary without its headings.
_SUMMARY = """\
## Objective
- Go through the stock lists of the toy project, one file at a time.

## Work State
### Completed
- The files read so far hold only shelf counts, and nothing in them needs a change.
### Active
- Reading the remaining files in the order in which they are named.

## Next Move
1. Read the next file, then wait for the user.

## Relevant Files
- `src`: the stock lists."""


def user_message(turn: int) -> str:
    return f"[lab turn {turn}] Go on with the stock lists."


def turn_of(request: Json) -> int:
    """Return the latest user turn that a request mentions, or 0."""
    return max(map(int, re.findall(r"\[lab turn (\d+)\]", json.dumps(request.get("messages")))), default=0)


def is_side_request(request: Json, summary_sign: str) -> bool:
    """Return whether it asks for a title, a label or a summary, and so is no step of the conversation."""
    if not request.get("tools") or request.get("tool_choice") == "none":
        return True
    return bool(summary_sign) and summary_sign in json.dumps(request["messages"][-1])


def is_child(request: Json) -> bool:
    return not turn_of(request) and CHILD_TASK in json.dumps(request["messages"])


@dataclass
class Script:
    turns: list[list[Call]]
    child: list[Call]
    summary_sign: str = ""
    _turn: int = 1
    _steps: Iterator[int] = field(default_factory=count)

    def answer(self, request: Json) -> Json:
        if is_side_request(request, self.summary_sign):
            holds_a_file = "shelf" in json.dumps(request["messages"])
            return {"role": "assistant", "content": _SUMMARY if holds_a_file else "Stock lists"}
        self._turn = max(self._turn, turn_of(request))  # compaction can drop the user's message
        pending, step = self.child if is_child(request) else self.turns[self._turn - 1], next(self._steps)
        message: Json = {"role": "assistant", "reasoning_content": f"Step {step}: choose the next move."}
        if not pending:
            return message | {"content": f"Done at step {step}. The lists hold only counts."}
        call = pending.pop(0)
        function = {"name": call.tool, "arguments": json.dumps(call.arguments)}
        return message | {"tool_calls": [{"index": 0, "id": f"call_{step}", "type": "function", "function": function}]}


def _reply(request: Json, message: Json) -> tuple[str, str]:
    """Return the content type and body. Usage has no cached count, since there is no cache to report on."""
    prompt, completion = len(json.dumps([request["messages"], request.get("tools")])) // 4, len(str(message)) // 4
    usage = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
    head = {"id": "chatcmpl-lab", "created": 0, "model": request["model"]}
    end = {"index": 0, "finish_reason": "tool_calls" if "tool_calls" in message else "stop"}
    if not request.get("stream"):
        whole = head | {"object": "chat.completion", "choices": [end | {"message": message}], "usage": usage}
        return "application/json", json.dumps(whole)
    head["object"] = "chat.completion.chunk"
    chunks = [
        head | {"choices": [{"index": 0, "delta": message, "finish_reason": None}]},
        head | {"choices": [end | {"delta": {}}], "usage": usage},
    ]
    return "text/event-stream", "".join(f"data: {data}\n\n" for data in [*map(json.dumps, chunks), "[DONE]"])


@contextmanager
def scripted_model(script: Script) -> Iterator[str]:
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            kind, body = _reply(request, script.answer(request))
            self.send_response_only(200)
            self.send_header("Content-Type", kind)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body.encode())

    with ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:  # HTTPServer would look up its own name
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()
