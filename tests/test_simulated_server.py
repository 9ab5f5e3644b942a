"""Holds the simulated Mac's stand-in Ollama to what is known of the real one."""

import hashlib
import json
from datetime import datetime

import psutil
import pytest
import requests
from pytest import approx

from support.mac import GIB, M5_16GB, M5_64GB, Bursts, simulated_mac

QWEN, LLAMA, HYBRID = "qwen3:4b", "llama3.2:1b", "qwen3.5:9b"


@pytest.fixture
def mac(tmp_path):
    with simulated_mac(tmp_path, M5_16GB) as mac:
        yield mac


def words(count, first="first", edited_at=None):
    text = [first, *["word"] * (count - 1)]
    if edited_at:
        text[edited_at] = "edited"
    return " ".join(text)


def post(mac, path, **body):
    return requests.post(mac.url + path, json=body)


def listed(mac, listing):
    return requests.get(f"{mac.url}/api/{listing}").json()["models"]


def ask(mac, model, text, context=None, **more):
    body = {"messages": [{"role": "user", "content": text}], "options": {"num_predict": 1, "num_ctx": context}}
    return post(mac, "/api/chat", model=model, stream=False, **body | more).json()


def reread(mac, model, text, context=16_384):
    reply = ask(mac, model, text, context)
    return reply["prompt_eval_count"] - reply["prompt_eval_cached_count"]


def test_speeds_are_those_of_an_m5(mac):
    cold, repeated = (ask(mac, QWEN, words(13_210), 13_568) for _ in range(2))
    assert cold["prompt_eval_count"] == repeated["prompt_eval_cached_count"] + 1 == 13_220
    assert cold["prompt_eval_duration"] == approx(32e9, rel=0.04)
    assert repeated["prompt_eval_duration"] == approx(42e6, rel=0.04)
    assert cold["load_duration"] > 1e9 > 50 * repeated["load_duration"]
    assert ask(mac, LLAMA, words(130_000), 131_072)["prompt_eval_duration"] == approx(356e9, rel=0.04)


def test_the_first_token_arrives_before_the_clock_moves_on(mac):
    mac.preload(QWEN)
    body = {"model": QWEN, "messages": [{"role": "user", "content": words(1000)}], "options": {"num_predict": 91}}
    started = mac.now()
    with requests.post(f"{mac.url}/api/chat", json=body, stream=True) as response:
        arrivals = [mac.now() - started for _ in response.iter_lines(chunk_size=1)]
    assert arrivals[0] == approx(2.1, abs=0.3)
    assert arrivals[-1] == approx(2.1 + 3, abs=0.3)


def test_a_gguf_runner_is_shared_by_copies_and_reloaded_for_options(mac):
    post(mac, "/api/create", model="copy", parameters={"num_ctx": 8192}, **{"from": QWEN})
    for model, context in [("copy", None), (QWEN, 8192)]:
        ask(mac, model, "hello", context)
        assert [(row["name"], row["context_length"]) for row in listed(mac, "ps")] == [("copy:latest", 8192)]
    ask(mac, QWEN, "hello")
    assert [(row["name"], row["context_length"]) for row in listed(mac, "ps")] == [(QWEN, 4096)]


def test_runners_expire_and_are_evicted(mac):
    for _ in range(2):
        ask(mac, QWEN, "hello")
        expires = datetime.fromisoformat(listed(mac, "ps")[0]["expires_at"]).timestamp()
        assert expires - mac.now() == approx(300, abs=1)
        mac.sleep(200)
    mac.sleep(101)
    assert listed(mac, "ps") == []
    mac.preload(QWEN, num_ctx=32_768)
    mac.preload(LLAMA, num_ctx=131_072)
    assert [row["name"] for row in listed(mac, "ps")] == [LLAMA]
    post(mac, "/api/chat", model=LLAMA, messages=[], keep_alive=0)
    assert listed(mac, "ps") == []


def test_stored_prompts_are_hidden_from_ps_and_make_the_machine_swap(mac):
    mac.preload(QWEN, num_ctx=16_384)
    size = listed(mac, "ps")[0]["size"]
    seconds = [ask(mac, QWEN, words(13_000, first), 16_384)["prompt_eval_duration"] for first in "abcdef"]
    assert seconds[-1] == approx(3 * seconds[0], rel=0.06)
    assert listed(mac, "ps")[0]["size"] == size
    assert 7 * GIB < mac.peak_bytes() - size <= 8 * GIB
    assert reread(mac, QWEN, words(13_000, "e")) == 1
    assert reread(mac, QWEN, words(13_000, "a")) > 13_000


def test_a_prompt_larger_than_the_store_is_lost(tmp_path):
    with simulated_mac(tmp_path, M5_16GB, settings={"LLAMA_ARG_CACHE_RAM": "256"}) as mac:
        assert min(reread(mac, QWEN, words(3000, first)) for first in "aba") > 3000
        assert mac.server_env()["LLAMA_ARG_CACHE_RAM"] == "256"


def test_overflow_is_cut_or_refused(mac):
    assert ask(mac, QWEN, words(5000))["prompt_eval_count"] == 2050
    assert "exceed_context_size_error" in ask(mac, QWEN, words(5000), truncate=False)["error"]
    post(mac, "/api/pull", model="jinja-only:1b")
    assert "exceed_context_size_error" in ask(mac, "jinja-only:1b", words(5000))["error"]
    assert mac.requests()[-1]["status"] == 400
    assert mac.pulls() == ["jinja-only:1b"]


@pytest.mark.parametrize(("model", "late_edit"), [("qwen3.5:0.8b", 1024 + 4), (HYBRID, 3010)])
def test_hybrids_resume_only_at_saved_places(tmp_path, model, late_edit):
    with simulated_mac(tmp_path, M5_64GB, models=(model,)) as mac:
        ask(mac, model, words(3000), 16_384)
        assert reread(mac, model, words(3000)) == 4
        assert reread(mac, model, words(3000, edited_at=2900)) == late_edit


def test_mlx_ignores_options_and_times_next_to_nothing_of_a_hit(tmp_path):
    model = "qwen3:4b-mlx"
    with simulated_mac(tmp_path, M5_16GB, models=(model,)) as mac:
        mac.preload(model)
        assert ask(mac, model, words(6000), 8192)["prompt_eval_count"] > 6000
        hit = ask(mac, model, words(6000), 2048)
        assert hit["prompt_eval_duration"] < 1e5 < 30e6 < hit["total_duration"]
        post(mac, "/api/create", model="copy", parameters={"num_ctx": 8192}, **{"from": model})
        mac.preload("copy")
        assert {row["name"]: row["context_length"] for row in listed(mac, "ps")} == {model: 4096, "copy:latest": 8192}


def test_a_name_with_two_builds_is_listed_twice_and_runs_on_mlx(tmp_path):
    with simulated_mac(tmp_path, M5_64GB) as mac:
        mlx, gguf = listed(mac, "tags")
        assert (mlx["name"], gguf["name"], gguf["details"]["runner"]) == (HYBRID, HYBRID, "llamacpp")
        mac.preload(HYBRID)
        assert [(row["digest"], row["context_length"]) for row in listed(mac, "ps")] == [(mlx["digest"], 262_144)]
        facts = post(mac, "/api/show", model=HYBRID).json()["model_info"]
        assert facts["general.architecture"] == "qwen3_5"
        assert not any("ssm" in name or "attention" in name for name in facts)


def test_llama_prints_tools_only_in_a_last_user_turn_and_cannot_think(mac):
    def rendered(*roles):
        messages = [{"role": role, "content": f"text{index}"} for index, role in enumerate(roles)]
        tools = [{"type": "function", "function": {"name": "grep"}}]
        reply = ask(mac, LLAMA, "", messages=messages, tools=tools, _debug_render_only=True)
        return reply["_debug_info"]["rendered_template"]

    prompt = rendered("user", "assistant", "user")
    assert prompt.index("text1") < prompt.index("grep") < prompt.index("text2")
    assert "grep" not in rendered("user", "assistant", "tool")
    assert "does not support thinking" in ask(mac, LLAMA, "hello", think=True)["error"]


def test_an_uploaded_model_pays_by_the_batch(mac):
    digest = f"sha256:{hashlib.sha256(b'GGUF').hexdigest()}"
    requests.post(f"{mac.url}/api/blobs/{digest}", data=b"GGUF")
    post(mac, "/api/create", model="tiny", files={"model.gguf": digest}, template="{{ .Prompt }}")
    few, many = (ask(mac, "tiny", words(count, str(count)))["prompt_eval_duration"] for count in (10, 490))
    assert few == approx(many, rel=0.06)
    assert ask(mac, "tiny", words(130_000), 131_072)["prompt_eval_duration"] == approx(20e9, rel=0.04)


@pytest.mark.parametrize("counts", [True, False])
def test_the_cached_count_can_be_left_out(tmp_path, counts):
    with simulated_mac(tmp_path, M5_16GB, counts=counts) as mac:
        assert ("prompt_eval_cached_count" in ask(mac, QWEN, "hello")) == counts
        options = {"max_tokens": 1, "stream": True, "stream_options": {"include_usage": True}}
        stream = post(mac, "/v1/chat/completions", model=QWEN, messages=[{"role": "user", "content": "hi"}], **options)
        *_, usage, end = stream.text.strip().replace("data: ", "").split("\n\n")
        assert end == "[DONE]"
        assert ("prompt_tokens_details" in json.loads(usage)["usage"]) == counts
        [pid] = mac.server_pids()
    assert not psutil.pid_exists(pid)


def test_a_burst_slows_only_the_work_that_it_overlaps():
    bursts = Bursts(cores=4, seconds=10, period=60, slowdown=2)
    assert [bursts.stretch(0, 50), bursts.stretch(50, 2), bursts.stretch(45, 20)] == [50, 4, 25]
    assert bursts.seconds_on(115) == 15
