"""The stand-in's HTTP interface."""

import json
import os
import socket
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import chain
from socketserver import TCPServer

from support.mac.clock import READING_TIMEOUT_S
from support.mac.ollama import ApiError, openai
from support.mac.ollama.chat import Chat, joined
from support.mac.ollama.scheduler import Scheduler
from support.mac.ollama.store import Store


class Server(ThreadingHTTPServer):
    timeout = 0.05  # how often an idle server looks for runners that have expired
    request_queue_size = 64

    def __init__(self, port, state, env):
        self.state = state
        self.store = Store(state, env.get("OLLAMA_MODELS", ""))
        self.scheduler = Scheduler(state, env)
        super().__init__(("127.0.0.1", port), Handler)

    def server_bind(self):
        TCPServer.server_bind(self)  # HTTPServer's would look up the host's name, which can take seconds


def _line(record):
    return json.dumps(record) + "\n"


class Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def handle_any(self):
        data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.log_entry = {"server": os.getpid(), "method": self.command, "path": self.path, "model": None}
        self.server.scheduler.expire_idle()
        with suppress(ConnectionError):  # the caller has hung up
            try:
                self.route(data)
            except ApiError as error:
                is_v1 = self.path.startswith("/v1/")
                self.send_json(openai.error(error.status, str(error)) if is_v1 else {"error": str(error)}, error.status)

    do_GET = do_HEAD = do_POST = do_DELETE = handle_any

    def route(self, data):
        store = self.server.store
        if self.path.startswith("/api/blobs/"):
            self.blob(self.path.removeprefix("/api/blobs/"), data)
            return
        body = self.parse(data)
        match self.command, self.path:
            case "GET", "/api/version":
                self.send_json({"version": self.server.state.machine.version})
            case "GET", "/api/tags":
                self.send_json({"models": store.tags()})
            case "GET", "/api/ps":
                self.send_json({"models": self.server.scheduler.running()})
            case "GET", "/v1/models":
                models = [{"id": row["name"], "object": "model", "owned_by": "library"} for row in store.tags()]
                self.send_json({"object": "list", "data": models})
            case "POST", "/api/show":
                self.send_json(store.find(body["model"]).shown())
            case "POST", "/api/create":
                store.create(body)
                self.send_json({"status": "success"})
            case "DELETE", "/api/delete":
                self.server.scheduler.unload(store.find(body["model"]))
                store.delete(body["model"])
                self.send_json({})
            case "POST", "/api/pull":
                self.pull(body)
            case "POST", "/api/chat":
                self.chat(body, as_whole=lambda record: record, as_part=_line, content_type="application/x-ndjson")
            case "POST", "/v1/chat/completions":
                usage = (body.get("stream_options") or {}).get("include_usage")
                self.chat(
                    openai.native_request(body),
                    as_whole=openai.completion,
                    as_part=lambda record: openai.events(record, usage),
                    content_type="text/event-stream",
                )
            case _:
                raise ApiError(404, "404 page not found")

    def parse(self, data):
        try:
            body = json.loads(data or b"{}")
        except ValueError as error:
            raise ApiError(400, str(error)) from None
        self.log_entry["model"] = body.setdefault("model", "") or None
        return body

    def blob(self, digest, data):
        if self.command == "HEAD":
            self.send_json({}, 200 if self.server.store.has_blob(digest) else 404)
        else:
            self.server.store.add_blob(digest, data)
            self.send_json({}, 201)

    def pull(self, body):
        lines = list(self.server.store.pull(body["model"]))
        if body.get("stream") is False:
            self.send_json(lines[-1], 500 if "error" in lines[-1] else 200)
        else:
            self.begin(200, "application/x-ndjson")
            self.wfile.write("".join(map(_line, lines)).encode())

    def chat(self, body, as_whole, as_part, content_type):
        chat = Chat(self.server.scheduler, self.server.store.find(body["model"]), body, self.log_entry)
        with closing(chat.records()) as records:
            if body.get("stream") is False:
                self.send_json(as_whole(joined(records)))
                return
            first = next(records)  # an error up to here still gets its own status
            self.begin(200, content_type)
            for record in chain([first], records):
                self.wfile.write(as_part(record).encode())
                if record.get("eval_count", 0) > 1:
                    self.wait_until_read()

    def wait_until_read(self):
        """A queued request must not move the clock while this caller is still timing its tokens."""
        with suppress(OSError):
            self.connection.shutdown(socket.SHUT_WR)
            self.connection.settimeout(READING_TIMEOUT_S)
            self.connection.recv(1)

    def begin(self, status, content_type):
        self.server.state.log("requests", status=status, **self.log_entry)
        self.send_response_only(status)
        self.send_header("Content-Type", content_type)
        self.end_headers()

    def send_json(self, value, status=200):
        self.begin(status, "application/json; charset=utf-8")
        if self.command != "HEAD":
            self.wfile.write(_line(value).encode())
