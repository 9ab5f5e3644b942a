"""Addresses, keys, and each server's way of reporting a hit."""

import json
import tarfile

import pytest
import requests

from labutils.clients.address import Address, parse_host
from labutils.clients.detect import client_for
from labutils.clients.model_layers import is_stepped, kv_bytes_per_token
from labutils.clients.usage import numeric_fields, read_reply
from labutils.common.errors import LabError
from labutils.measure.calibration import count_tokens
from labutils.measure.trial import Trial
from labutils.prompts import QUESTION
from labutils.servers.server import ServerOptions, open_connection
from labutils.tables.visibility import count_as_sent
from support import fakes
from support.data import shared
from support.mac import M5_64GB, simulated_mac

HELLO = {"messages": [{"role": "user", "content": "hello"}]}


@pytest.mark.parametrize(
    ("given", "url"),
    {
        "": "http://127.0.0.1:11434",
        "box": "http://box:11434",
        " 'box:1234' ": "http://box:1234",
        '" 1.2.3.4 "': "http://1.2.3.4:11434",
        ":1234": "http://127.0.0.1:1234",
        "box:": "http://box:11434",
        "::1": "http://[::1]:11434",
        "[::1]": "http://[::1]:11434",
        "[::1]:99": "http://[::1]:99",
        "0.0.0.0": "http://127.0.0.1:11434",
        "[::]:8": "http://[::1]:8",
        "::": "http://[::1]:11434",
        "http://box": "http://box:80",
        "HTTPS://box/": "https://box:443",
        "box:1234/ollama/": "http://box:1234/ollama",
        "ollama.com": "https://ollama.com:443",
        "box:65535": "http://box:65535",
    }.items(),
)
def test_hosts_are_read_as_ollama_reads_them(given, url):
    assert parse_host(given) == url


@pytest.mark.parametrize("given", ["ftp://box", "http://me:secret@box", "box?key=secret", "a:b:c"])
def test_odd_addresses_are_refused_without_repeating_a_secret(given):
    with pytest.raises(LabError) as refusal:
        parse_host(given)
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize("given", ["localhost:80800", "box:0", "https://box:-1", "box:8o80", "[::1]:65536/v1"])
def test_a_port_that_cannot_be_is_an_error_and_not_ollamas_usual_one(given):
    with pytest.raises(LabError, match="from 1 to 65535"):
        parse_host(given)


def test_a_key_goes_only_over_https_or_loopback(monkeypatch):
    monkeypatch.setenv("KEY", "sk-secret")
    for host in ["https://api.example", "localhost:1", "[::1]:1"]:
        endpoint = Address.parse(host, "KEY")
        assert endpoint.headers == {"Authorization": "Bearer sk-secret"} and "secret" not in repr(endpoint)
    for host, key, headers in [("box.example", "KEY", []), ("127.0.0.1.example", None, ["X-Api-Key: sk-secret"])]:
        with pytest.raises(LabError, match="HTTPS or loopback"):
            Address.parse(host, key, headers)
    with pytest.raises(LabError, match=r"^(?!.*sk-secret)"):
        Address.parse("localhost", "sk-secret")


def test_no_key_is_sent_unless_named_and_none_is_echoed_or_redirected(monkeypatch, tmp_path):
    (tmp_path / "netrc").write_text("default login me password secret")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    seen, usual = [], fakes.hosted("someone", fakes.deepseek_usage)

    def answer(request):
        seen.append(request)
        said = {"error": f"bad {request.headers.get('Authorization')}"}
        return (307, said, {"Location": "/elsewhere"}) if request.chat else usual(request)

    with fakes.serving(answer) as url:
        client_for(Address.parse(url))
        assert not any("Authorization" in request.headers for request in seen)
        with pytest.raises(LabError, match=r"bad Bearer \[hidden\]"):
            client_for(Address.parse(url, "OPENAI_API_KEY")).chat("the-model", HELLO, None)
    assert "/elsewhere" not in [request.path for request in seen]


@pytest.mark.parametrize(
    ("record", "total", "cached", "as_sent"),
    [
        ({"prompt_eval_count": 601}, 601, None, "absent"),
        ({"prompt_eval_count": 601, "prompt_eval_cached_count": 0}, 601, 0, "0"),
        ({"prompt_eval_count": 601, "prompt_eval_cached_count": 597}, 601, 597, "597"),
        ({"usage": {"prompt_tokens": 601, "prompt_tokens_details": None}}, 601, None, "null"),
        ({"usage": {"prompt_tokens": 601, "prompt_tokens_details": {"cached_tokens": None}}}, 601, None, "null"),
        ({"usage": {"prompt_tokens": 601, "prompt_tokens_details": {"cached_tokens": 0}}}, 601, 0, "0"),
        ({"usage": fakes.deepseek_usage(601, 576)}, 601, 576, "576"),
        ({"usage": {"input_tokens": 601, "input_tokens_details": {"cached_tokens": 512}}}, 601, 512, "512"),
        # Totals that leave the cached part out: llama-server's timings, and Anthropic's usage.
        ({"timings": {"prompt_n": 1, "cache_n": 600}}, 601, 600, "600"),
        (
            {"usage": {"input_tokens": 1, "cache_read_input_tokens": 500, "cache_creation_input_tokens": 100}},
            601,
            500,
            "500",
        ),
        ({"usage": {"prompt_tokens": 601, "cache_read_input_tokens": 500}}, 601, 500, "500"),
    ],
)
def test_usage_in_each_spelling(record, total, cached, as_sent):
    reply = read_reply(numeric_fields(record), 1, 1)
    assert (reply.prompt_tokens, reply.cached_tokens, count_as_sent(reply.fields)) == (total, cached, as_sent)


def cold_and_repeated(answer, model="the-model"):
    with fakes.serving(answer) as url, open_connection(ServerOptions(url, model)) as connection:
        connection.context = 4096
        trial = Trial(connection, count_tokens(connection))
        system = trial.fresh_prompt(1000)
        return connection.server.kind, trial.ask("cold", system, QUESTION), trial.ask("again", system, QUESTION)


ERAS = {
    "0.1.48": (lambda n, k: {"prompt_eval_count": n - k} if n - k > 1 else {}, None, "expected"),
    "0.3.14": (lambda n, k: {"prompt_eval_count": n}, None, "reported"),
    "0.30.0": (lambda n, k: {"prompt_eval_count": n - k}, None, "expected"),
    "0.33.2": (lambda n, k: {"prompt_eval_count": n}, None, "reported"),
    "0.33.3": (lambda n, k: {"prompt_eval_count": n, "prompt_eval_cached_count": k}, 999, "reported"),
    "0.40.13": (lambda n, k: {"prompt_eval_count": n, "prompt_eval_cached_count": min(k, n - 4)}, 996, "reported"),
}


@pytest.mark.parametrize("version", ERAS)
def test_each_ollama_era_gives_the_whole_prompt_and_an_honest_count(version):
    final, cached, source = ERAS[version]
    kind, cold, again = cold_and_repeated(fakes.ollama_era(version, final))
    assert kind == "ollama" and cold.prompt_tokens == again.prompt_tokens == 1000
    assert (again.cached_reported, again.prompt_source) == (cached, source)


def test_null_is_a_miss_only_where_a_repeat_gives_a_count():
    kind, cold, again = cold_and_repeated(fakes.hosted("sglang", fakes.sglang_usage))
    assert (kind, cold.cached_reported, again.cached_reported) == ("sglang", 0, 999)
    _, cold, again = cold_and_repeated(fakes.hosted("sglang", lambda n, k: fakes.sglang_usage(n, 0)))
    assert (cold.cached_reported, again.cached_reported) == (None, None)


def test_lm_studio_is_known_and_offers_only_its_loaded_model():
    listed = [
        {"id": "the-model", "type": "llm", "state": "loaded", "loaded_context_length": 4096},
        {"id": "on-disk", "type": "llm", "state": "not-loaded"},
    ]
    answer = fakes.hosted("organization_owner", lambda n, k: {"prompt_tokens": n}, {"/api/v0/models": {"data": listed}})
    with fakes.serving(answer) as url:
        client = client_for(Address(url))
        assert (client.server.kind, client.model_names()) == ("lm-studio", ["the-model"])
        assert client.model_info("the-model").context == 4096


def test_a_cold_request_that_the_server_calls_cached_is_rejected():
    with pytest.raises(LabError, match="never seen"):
        cold_and_repeated(fakes.hosted("x", lambda n, k: fakes.deepseek_usage(n, n // 2)))


@pytest.mark.parametrize(
    "said",
    [
        "the input length exceeds the context length",
        json.dumps({"error": {"type": "exceed_context_size_error", "n_ctx": 4096}}),
        "prompt is longer than the context length",
        "input exceeds the model's maximum context length",
    ],
)
def test_each_shape_of_overflow_is_named(said):
    usual = fakes.ollama_era("0.33.0", None)
    refusing = fakes.serving(lambda request: (400, {"error": said}) if request.chat else usual(request))
    with refusing as url, pytest.raises(LabError, match="longer than the server's context"):
        client_for(Address(url)).chat("any", HELLO, 2048)


@pytest.mark.parametrize(
    ("name", "hit"), [("vllm_flag_hit", True), ("vllm_flag_miss", False), ("vllm_noflag_hit", None), ("mlx_hit", True)]
)
def test_recorded_streams(name, hit):
    with tarfile.open(shared("server-replies.tar.xz")) as archive:
        stream = archive.extractfile(f"server-replies/{name}_stream.sse").read()
    usual = fakes.hosted("vllm", None)
    with fakes.serving(lambda request: (200, stream) if request.chat else usual(request)) as url:
        reply = client_for(Address(url)).chat("the-model", HELLO, None)
    assert reply.prompt_tokens > 100 and reply.prefill_s is None
    assert hit == (None if reply.cached_tokens is None else reply.cached_tokens > reply.prompt_tokens / 2)


def test_kv_cache_sizes():
    qwen = {"block_count": 36, "attention.head_count": 32, "attention.head_count_kv": 8, "embedding_length": 2560}
    assert kv_bytes_per_token(qwen | {"attention.key_length": 128, "attention.value_length": 128}) == 147_456
    assert kv_bytes_per_token(qwen | {"block_count": 16, "embedding_length": 2048}) == 32 * 1024  # llama3.2:1b
    hybrid = {"block_count": 24, "attention.head_count_kv": [0, 0, 0, 2] * 6, "attention.key_length": 256}
    assert kv_bytes_per_token(hybrid) == 12 * 1024
    assert kv_bytes_per_token({}) is None
    nested = {"family": "qwen3_5", "block_count": 32}  # safetensors: no heads, and no word of its layers' kinds
    assert kv_bytes_per_token(nested) == 32 * 1024 and is_stepped(nested) and not is_stepped(qwen | {"family": "qwen3"})


@pytest.mark.parametrize(
    "said",
    [
        "Unsupported parameter: 'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead.",
        "Invalid 'max_output_tokens': integer below minimum value. Expected a value >= 16, but got 1 instead.",
    ],
)
def test_a_model_that_refuses_one_token_is_asked_for_sixteen(said):
    usual, refused = fakes.hosted("openai", fakes.deepseek_usage), []

    def answer(request):
        if (chat := request.chat) and ("temperature" in chat or chat.get("max_completion_tokens", 0) < 16):
            refused.append(chat)
            return 400, {"error": {"message": said}}
        return usual(request)

    _, cold, again = cold_and_repeated(answer)
    assert len(refused) == 1 and (cold.prompt_tokens, again.cached_reported) == (1000, 999)


def test_of_two_builds_under_one_name_the_one_that_runs_is_described_and_unloaded(tmp_path):
    with simulated_mac(tmp_path, M5_64GB) as mac:
        client = client_for(Address(mac.url))
        mac.preload("qwen3.5:9b")
        (loaded,) = requests.get(f"{mac.url}/api/ps").json()["models"]
        assert client.model_info("qwen3.5:9b").digest == loaded["digest"] and client.model_names() == ["qwen3.5:9b"]
        client.unload("qwen3.5:9b")
        assert client.running_models() == []
