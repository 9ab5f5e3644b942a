"""The recording proxy, before a real Ollama and before a raw socket that misbehaves."""

import copy
import gzip
import json
import random
import re
import socket
import socketserver
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from datetime import datetime

import brotli
import pytest
import requests
from urllib3.response import zstd

from labutils.clients.address import Address
from labutils.clients.detect import client_for
from labutils.common.errors import LabError
from labutils.common.processes import free_port
from labutils.servers.server import ServerOptions, open_connection
from labutils.traffic.audit.auditor import audit
from labutils.traffic.record import recordings
from labutils.traffic.record.proxy import recording
from labutils.traffic.record.reply_streams import read_chunks
from support import servers, talks
from support.commands import start, wait_for

CHAT = {"model": "m", "messages": [{"role": "user", "content": "hello"}]}
STREAM = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
DONE = b"data: [DONE]\n\n"


def chunk(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


@contextmanager
def raw_upstream(answer):
    """`answer(head, body, socket)` writes the reply itself."""

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            head = b"".join(iter(lambda: self.rfile.readline().strip(b"\n"), b"\r")).decode()
            length = re.search(r"content-length: (\d+)", head, re.IGNORECASE)
            answer(head, self.rfile.read(int(length[1])) if length else b"", self.connection)

    class Server(socketserver.ThreadingTCPServer):
        request_queue_size, daemon_threads = 64, True

    with Server(("127.0.0.1", 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever, args=[0.01], daemon=True).start()
        yield f"127.0.0.1:{listener.server_address[1]}"
        listener.shutdown()


def finishing(head, body, connection):
    connection.sendall(STREAM + chunk(DONE) + chunk(b""))


def lines_of(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


@contextmanager
def recorder(upstream, out):
    with start("record", "--upstream", upstream, "--port", "0", "--out", out, cwd=out.parent) as process:
        try:
            yield process, re.search(r"http://[\d.:]+", process.stdout.readline())[0]
        finally:
            process.terminate()


def test_each_of_ollamas_four_apis_gets_a_live_line_with_its_cached_share(ollama, tmp_path):
    with (
        open_connection(ServerOptions(ollama, "builtin")) as model,
        recorder(ollama, tmp_path / "r.jsonl") as (process, url),
    ):
        process.stdout.readline()
        said = []
        for seed, api in enumerate(talks.APIS.values()):
            for turn, request in enumerate(talks.conversation(1, seed, system=talks.text(300, seed))):
                path, body = api(request | {"model": model.name, "reasoning_effort": "high"})
                reply = requests.post(
                    url + path,
                    json=body
                    | {
                        "stream": bool(turn),
                        "max_tokens": 8,
                        "max_output_tokens": 8,
                        "options": {"num_predict": 8},
                        "stream_options": {"include_usage": True},
                    },
                )
                assert reply.status_code == 200 and "OK" in reply.text
                said.append(process.stdout.readline())
        requests.post(url + path, json=body | {"think": "low"}).raise_for_status()
        assert "BREAK: effort" in process.stdout.readline()
        assert requests.get(f"{url}/api/version").json() == requests.get(f"{ollama}/api/version").json()
    assert all(60 < int(re.search(r"cache +(\d+)% expected.*append", line)[1]) < 100 for line in said[1::2]), said
    lines = lines_of(tmp_path / "r.jsonl")
    assert len(lines) == 9 and all(line["reply"]["prompt_tokens"] > 300 and line["complete"] for line in lines)


@pytest.mark.parametrize(
    ("opening", "token", "end"),
    [
        (
            b'{"message": {"role": "assistant"}}',
            b'{"message": {"thinking": "a"}}',
            b'{"prompt_eval_count": 9, "prompt_eval_cached_count": 4}',
        ),
        (
            b": ping",
            b'data: {"choices": [{"delta": {"content": "a"}}]}',
            b'data: {"usage": {"prompt_tokens": 9, "prompt_cache_hit_tokens": 4}}',
        ),
        (
            b'data: {"type": "message_start", "message": {"usage": {"input_tokens": 1}}}',
            b'data: {"type": "content_block_delta"}',
            b'data: {"type": "message_delta", "usage": {"input_tokens": 5, "cache_read_input_tokens": 4}}',
        ),
    ],
)
def test_the_wait_ends_at_the_first_token_and_the_last_usage_counts(opening, token, end):
    reply = read_chunks([(0.1, opening + b"\n" + token[:9]), (2.0, token[9:] + b"\n"), (3.0, end + b"\n")])
    assert (reply.wait_s, reply.total_s, reply.prompt_tokens, reply.cached_tokens) == (2.0, 3.0, 9, 4)


def test_requests_pass_unchanged_and_no_credential_is_written(tmp_path):
    seen, key = [], "sk-planted-key-0123456789"
    usage = gzip.compress(b'{"usage": {"prompt_tokens": 9, "prompt_tokens_details": {"cached_tokens": 4}}}')

    def answer(head, body, connection):
        seen.append((head, body))
        more = b"Content-Encoding: gzip\r\nSet-Cookie: a=1\r\nContent-Length: %d" % len(usage)
        connection.sendall(b"HTTP/1.1 200 OK\r\n" + more + b"\r\n\r\n" + usage)

    body = json.dumps(CHAT | {"messages": [{"role": "user", "content": f"my .env has {key}"}]}, indent=2).encode()
    headers = {"Authorization": f"Bearer {key}", "X-Session-Token": "planted", "X-Odd": "planted", "X-Session-Id": "s1"}
    with raw_upstream(answer) as upstream, recording(f"{upstream}/planted/v1", tmp_path / "r.jsonl") as url:
        for _ in range(2):
            reply = requests.post(f"{url}/chat/completions?key=planted%2F", data=body, headers=headers, stream=True)
            assert reply.raw.read() == usage and reply.headers["Set-Cookie"] == "a=1"
        assert requests.get(url, headers={"Host": "rebound.example"}).status_code == 403
    head, sent = seen[1]
    assert len(seen) == 2 and sent == body and head.startswith("POST /planted/v1/chat/completions?key=planted%2F ")
    assert all(f"{name}: {value}" in head for name, value in headers.items()) and "Cookie" not in head
    assert (
        "planted" not in (tmp_path / "r.jsonl").read_text() and (tmp_path / "r.jsonl").stat().st_mode & 0o777 == 0o600
    )
    line = lines_of(tmp_path / "r.jsonl")[0]
    assert (line["reply"]["cached_tokens"], line["headers"]["x-session-id"], line["format"]) == (4, "s1", 1)


@pytest.mark.parametrize(("encoding", "compress"), [("br", brotli.compress), ("zstd", zstd.compress)])
def test_compressed_requests_and_replies_are_recorded(encoding, compress, tmp_path):
    usage, body = compress(b'{"usage": {"prompt_tokens": 9}}'), compress(json.dumps(CHAT).encode())

    def answer(head, sent, connection):
        more = f"Content-Encoding: {encoding}\r\nContent-Length: {len(usage)}\r\nX-Same: {sent == body}"
        connection.sendall(f"HTTP/1.1 200 OK\r\n{more}\r\n\r\n".encode() + usage)

    with raw_upstream(answer) as upstream, recording(upstream, tmp_path / "r.jsonl") as url:
        reply = requests.post(f"{url}/v1/chat/completions", body, headers={"Content-Encoding": encoding}, stream=True)
        assert reply.raw.read() == usage and reply.headers["X-Same"] == "True"
    (line,) = lines_of(tmp_path / "r.jsonl")
    assert line["request"] == CHAT and line["reply"]["prompt_tokens"] == 9


@pytest.mark.parametrize(
    ("ending", "complete"),
    [
        (b'event: error\ndata: {"type": "error", "error": {"type": "overloaded_error"}}\n\n', False),
        (b'data: {"type": "response.failed", "response": {}}\n\n', False),
        (b'data: {"error": {"message": "x"}}\n\n' + DONE, False),
        (b'{"error": "the runner stopped"}\n', False),
        (b'data: {"choices": [{"delta": {}, "finish_reason": "error"}]}\n\n' + DONE, False),
        (b'data: {"choices": [{"delta": {}, "finish_reason": "abort"}]}\n\n' + DONE, False),
        (b'data: {"choices": [{"finish_reason": "insufficient_system_resource"}]}\n\n' + DONE, False),
        (b'data: {"choices": [{"error": {"code": 502}, "finish_reason": "stop"}]}\n\n' + DONE, False),
        (b'data: {"object": "error", "message": "x"}\n\n' + DONE, False),
        (b'data: {"type": "response.completed", "response": {"status": "failed"}}\n\n', False),
        (b'event: error\r\ndata: {"message": "x"}\r\n\r\n' + DONE, False),
        (b'error: {"code": 500}\n\n' + DONE, False),
        (b": nothing more\n\n", False),
        (b'data: {"type": "response.output_item.done", "item": {"status": "failed"}}\n\n' + DONE, True),
        (b'data: {"choices": [{"delta": {"content": "b"}}]}\n\n', False),
        (b'data: {"type": "response.completed", "response": {"error": null}}\n\n', True),
        (b'data: {"choices": [{"delta": {"content": "error"}, "finish_reason": "stop"}]}\n\n', True),
    ],
)
def test_a_stream_that_ends_in_an_error_is_a_failure(ending, complete, tmp_path):
    def answer(head, body, connection):
        connection.sendall(STREAM + chunk(b'data: {"choices": []}\n\n') + chunk(ending) + chunk(b""))

    with raw_upstream(answer) as upstream, recording(upstream, tmp_path / "r.jsonl") as url:
        assert requests.post(f"{url}/v1/chat/completions", json=CHAT).content.endswith(ending)
    assert audit([tmp_path / "r.jsonl"]).turns[0].failed != complete


def test_keys_in_cookies_and_folders_in_headers_are_not_written(tmp_path):
    cookie = "planted-cookie-0123456789"
    headers = {
        "Cookie": f"session={cookie}; theme=dark",
        "X-Codex-Turn-Metadata": '{"cwd":"planted","request_kind":"compaction"}',
    }
    with raw_upstream(finishing) as upstream, recording(upstream, tmp_path / "r.jsonl") as url:
        requests.post(f"{url}/v1/chat/completions", json=CHAT | {"api_key": "planted"}, headers=headers)
        requests.post(f"{url}/v1/chat/completions", json={"messages": [talks.user(f"I read {cookie}")]})
    first, _ = lines_of(tmp_path / "r.jsonl")
    assert "planted" not in (tmp_path / "r.jsonl").read_text() and "compaction" in str(first["headers"])


def test_the_recorder_refuses_each_host_that_ollama_refuses(ollama, tmp_path):
    hosts = [
        "8.8.8.8",
        "203.0.113.9:11434",
        "[2001:db8::1]",
        "a.example",
        "localhost",
        "192.168.1.5",
        "[::1]:5",
        "a.local",
    ]
    with recording(ollama, tmp_path / "r.jsonl") as url:
        direct, proxied = (
            [requests.get(f"{server}/api/version", headers={"Host": host}).status_code for host in hosts]
            for server in (ollama, url)
        )
    assert direct == proxied == [403] * 4 + [200] * 4


def test_the_template_is_learnt_without_a_reload_and_without_losing_the_cache(ollama, tmp_path):
    sent = [copy.deepcopy(request) for request in talks.conversation(2, system=talks.text(9_000, "head"), words=400)]
    sent[-1]["messages"].append({"role": "system", "content": "Only read from now on."})
    with open_connection(ServerOptions(ollama, "builtin")) as model, recording(ollama, tmp_path / "r.jsonl") as url:
        for request in sent:
            options = {"num_ctx": 20_001, "num_batch": 256, "num_predict": 1}
            body = talks.as_ollama(request | {"model": model.name})[1] | {"options": options, "keep_alive": "2h"}
            requests.post(f"{url}/api/chat", json=body).raise_for_status()
            (loaded,) = requests.get(f"{ollama}/api/ps").json()["models"]
            assert loaded["context_length"] == 20_001
            assert datetime.fromisoformat(loaded["expires_at"]).timestamp() > time.time() + 3_600
    turns = audit([tmp_path / "r.jsonl"]).turns
    assert [(turn.cause, turn.detail) for turn in turns[1:]] == [(None, None)] * 2 + [("template", "late_system")]
    assert turns[0].waited_s > 3 * turns[1].waited_s
    assert [turn.prompt_tokens for turn in turns] == [
        line["reply"]["prompt_tokens"] for line in lines_of(tmp_path / "r.jsonl")
    ]


def test_any_habit_of_a_template_shows_without_asking_the_server_again(ollama, tmp_path):
    # The system prompt stands in the last turn, as in Mistral's templates, and tool results are left out.
    template = (
        '{{ range .Messages }}{{ if eq .Role "user" }}[INST]{{ .Content }}{{ end }}{{ end }}'
        "{{ .System }}{{ if .Tools }}[/INST]{{ end }}"
    )
    sent = [copy.deepcopy(request) for request in talks.conversation(2, system=talks.text(2_000, "head"), words=400)]
    sent[-1]["messages"][3]["content"] = "[cleared]"
    client = client_for(Address(ollama))
    model = client.create("habit", {"template": template}, servers.builtin_gguf().read_bytes())
    with recording(ollama, tmp_path / "r.jsonl") as url:
        for request in sent:
            chat = {"model": model, "messages": request["messages"], "max_tokens": 1}
            ignored = {"options": {"num_ctx": 1_000}, "keep_alive": 0}  # outside Ollama's native API
            requests.post(f"{url}/v1/chat/completions", json=chat | ignored).raise_for_status()
    assert client.loaded_context(model) > 1_000
    client.unload(model)
    client.remove_created()
    turns = audit([tmp_path / "r.jsonl"]).turns
    assert [turn.cause for turn in turns] == [None, None, "template", None]
    assert turns[2].lost_tokens > 0.9 * turns[1].prompt_tokens and not any(turn.truncated for turn in turns)


def test_32_streams_arrive_byte_for_byte_and_unbuffered(tmp_path):
    all_begun = threading.Barrier(64, timeout=30)  # no stream goes on until every client has its first bytes

    def payload(number):
        return random.Random(number).randbytes(200_000)

    def answer(head, body, connection):
        data = payload(json.loads(body)["seed"])
        connection.sendall(STREAM + chunk(data[:10]))
        all_begun.wait()
        connection.sendall(b"".join(chunk(data[at : at + 999]) for at in range(10, len(data), 999)) + chunk(b""))

    def fetch(number):
        reply = requests.post(f"{url}/v1/chat/completions", json=CHAT | {"seed": number}, stream=True)
        first = reply.raw.read(10)
        all_begun.wait()
        return first + reply.raw.read() == payload(number)

    with (
        raw_upstream(answer) as upstream,
        recording(upstream, tmp_path / "r.jsonl") as url,
        ThreadPoolExecutor(32) as pool,
    ):
        assert all(pool.map(fetch, range(32)))
    assert sorted(line["request"]["seed"] for line in lines_of(tmp_path / "r.jsonl")) == list(range(32))


def test_errors_cuts_and_disconnects_pass_through_and_are_recorded(tmp_path):
    hung_up = threading.Event()

    def answer(head, body, connection):
        fault = json.loads(body)["fault"]
        if fault == "error":
            connection.sendall(b"HTTP/1.1 429 Slow\r\nRetry-After: 7\r\nContent-Length: 4\r\n\r\nbusy")
        elif fault == "cut":
            connection.sendall(STREAM + chunk(b"data: {}\n\n"))
        elif not connection.recv(1):  # silent, as in a prefill, until the other side goes
            hung_up.set()

    out = tmp_path / "r.jsonl"
    with raw_upstream(answer) as upstream, recording(upstream, out) as url:
        reply = requests.post(f"{url}/api/chat", json=CHAT | {"fault": "error"})
        assert (reply.status_code, reply.text, reply.headers["Retry-After"]) == (429, "busy", "7")
        with pytest.raises(requests.exceptions.ChunkedEncodingError):
            requests.post(f"{url}/api/chat", json=CHAT | {"fault": "cut"})
        with pytest.raises(requests.Timeout):
            requests.post(f"{url}/api/chat", json=CHAT | {"fault": "silence"}, timeout=0.5)
        assert hung_up.wait(20)
    with recording(f"127.0.0.1:{free_port()}", out) as url:
        assert requests.post(f"{url}/api/chat", json=CHAT).status_code == 502
    assert [(line["status"], line["complete"]) for line in lines_of(out)] == [
        (429, True),
        (200, False),
        (None, False),
        (None, False),
    ]
    turns = audit([out]).turns
    assert all(turn.failed for turn in turns) and [turn.cancelled for turn in turns] == [False, False, True, False]


def test_a_failure_to_record_never_fails_the_request(tmp_path, monkeypatch, capsys):
    def full(*_):
        raise OSError("the disk is full")

    with raw_upstream(finishing) as upstream, recording(upstream, tmp_path / "r.jsonl") as url:
        assert requests.post(f"{url}/api/chat", data=b"not json").content == DONE
        monkeypatch.setattr(recordings.Writer, "append", full)
        assert requests.post(f"{url}/api/chat", json=CHAT).content == DONE
    assert capsys.readouterr().err.count("not recorded") == 2


def test_after_sigkill_every_finished_exchange_is_readable_and_the_file_goes_on(tmp_path):
    def lingering(head, body, connection):  # the agent takes [DONE] for the end, before the stream closes
        connection.sendall(STREAM + chunk(DONE))
        time.sleep(1)

    out = tmp_path / "r.jsonl"
    with raw_upstream(lingering) as upstream:
        for request in talks.conversation(1):
            with recorder(upstream, out) as (process, url):
                reply = requests.post(f"{url}/v1/chat/completions", json=request, stream=True)
                assert reply.raw.read(len(DONE)) == DONE
                process.kill()
                wait_for(lambda: process.poll() is not None)
            with out.open("a") as file:
                file.write('{"format":1,"ts":')
    found = audit([out])
    assert [turn.outcome for turn in found.turns] == ["start", "append"] and not found.damaged


def test_a_line_that_is_torn_at_any_byte_costs_only_itself(tmp_path):
    out, line = (
        tmp_path / "r.jsonl",
        json.dumps({"format": 1, "ts": 1.5, "request": {"prompt": 'é"\0'}}, ensure_ascii=False),
    )
    whole = line.replace(" ", "").encode()
    for length in range(1, len(whole)):
        out.write_bytes(whole[:length])
        with closing(recordings.Writer(out)) as writer:
            writer.append(recordings.Exchange(), json.dumps(CHAT).encode())
        found = audit([out])
        assert len(found.turns) == 1 and not found.damaged and "cut off" in found.notices[0], whole[:length]


def test_mistakes_are_refused_and_harm_no_file(tmp_path):
    (notes := tmp_path / "notes.txt").write_text("mine")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        for upstream, out, message in [
            ("127.0.0.1:9", notes, "not one of our recordings"),
            ("127.0.0.1:9", tmp_path / "r.jsonl", "in use"),
            (f"localhost:{port}", tmp_path / "r.jsonl", "own port"),
            ("http://me:secret@localhost", tmp_path / "r.jsonl", "password"),
        ]:
            with pytest.raises(LabError, match=message), recording(upstream, out, port):
                pass
    assert notes.read_text() == "mine"
