"""Stand-ins, only for faults and for reply shapes that cannot be run here."""

import json
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from os.path import commonprefix

import requests


@dataclass
class Request:
    method: str
    path: str
    headers: dict
    raw: bytes

    @property
    def chat(self):
        """The body, if this is a chat request with a prompt."""
        is_chat = self.path.endswith(("/api/chat", "/chat/completions"))
        return body if is_chat and (body := json.loads(self.raw)).get("messages") else None


@contextmanager
def serving(answer):
    """`answer(request)` returns (status, body) or (status, body, headers); None drops the connection."""

    class Handler(BaseHTTPRequestHandler):
        server_version = "fake"

        def handle_any(self):
            raw = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if (reply := answer(Request(self.command, self.path, dict(self.headers), raw))) is None:
                return
            status, body, *headers = reply
            self.send_response(status)
            for header in headers[0].items() if headers else ():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

        do_GET = do_POST = do_DELETE = handle_any

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def forward(upstream, request, chat=None):
    data = json.dumps(chat).encode() if chat else request.raw
    response = requests.request(request.method, upstream + request.path, data=data)
    return response.status_code, response.content


def rewriting(upstream, change):
    """A shim in front of a real server; `change` edits the first message's text."""

    def answer(request):
        if chat := request.chat:
            chat["messages"][0]["content"] = change(chat["messages"][0]["content"])
        return forward(upstream, request, chat)

    return serving(answer)


def events(*records):
    return b"".join(b"data: %s\n\n" % json.dumps(record).encode() for record in records) + b"data: [DONE]\n\n"


def openai_stream(usage):
    return events(
        {"choices": [{"delta": {"role": "assistant", "content": ""}}]},
        {"choices": [{"delta": {"content": "OK"}, "finish_reason": "length"}]},
        {"choices": [], "usage": usage},
    )


class Cache:
    """Counts a word as a token and remembers every prompt."""

    def __init__(self):
        self.seen = [[]]

    def read(self, chat):
        text = " ".join(f"<{message['role']}> {message['content']}" for message in chat["messages"])
        tokens = [piece for word in text.split() for piece in ([word] if word.isascii() else word)]
        cached = max(len(commonprefix([tokens, old])) for old in self.seen)
        self.seen.append(tokens)
        return len(tokens), min(cached, len(tokens) - 1)


def hosted(owner, usage, pages=None):
    """An OpenAI-style server whose usage block is `usage(total, cached)`."""
    cache = Cache()
    pages = {"/v1/models": {"data": [{"id": "the-model", "owned_by": owner}]}, **(pages or {})}

    def answer(request):
        if chat := request.chat:
            return 200, openai_stream(usage(*cache.read(chat)))
        return (200, pages[request.path]) if request.path in pages else (404, {})

    return answer


def deepseek_usage(total, cached):
    return {"prompt_tokens": total, "prompt_cache_hit_tokens": cached, "prompt_cache_miss_tokens": total - cached}


def sglang_usage(total, cached):
    """With --enable-cache-report, a miss is null."""
    return {"prompt_tokens": total, "prompt_tokens_details": {"cached_tokens": cached} if cached > 8 else None}


def ollama_era(version, final, shown=None):
    """An Ollama whose last line is `final(total, cached)`."""
    cache = Cache()
    pages = {"/api/version": {"version": version}, "/api/show": shown or {}, "/api/tags": {}, "/api/ps": {}}

    def answer(request):
        if chat := request.chat:
            total, cached = cache.read(chat)
            if request.path.startswith("/v1"):
                return 200, openai_stream({"prompt_tokens": total})
            return 200, {"message": {"content": "OK"}, "done": True, **final(total, cached)}
        return 200, pages.get(request.path, {})

    return answer
