"""`labutils audit --host` and `--replay`, on real servers."""

import copy
import json

import pytest

from support import fakes, servers, talks
from support.commands import labutils
from support.talks import assistant, conversation, tool, user

pytestmark = pytest.mark.server


def audited(file, *options, expect=0):
    done = labutils("audit", file, "--json", *options, cwd=file.parent, expect=expect)
    return json.loads(done.stdout) if done.stdout else done.stderr


@pytest.fixture
def eventful(tmp_path):
    """Appends, a title, a new tool, another effort with a stubbed result, and a late system message."""
    requests = [copy.deepcopy(request) for request in conversation(5, system=talks.SYSTEM * 15, words=200)]
    for index, request in enumerate(requests):
        request["tools"][0]["function"]["parameters"]["properties"]["path"]["pattern"] = "^src"  # as OpenCode 2 has
        request["tools"] += [tool("zip")] * (index >= 4)
        request["reasoning_effort"] = "low" if index >= 6 else "high"
        request["messages"][11:12] = [
            message | {"content": "[cleared]"} if index >= 6 else message for message in request["messages"][11:12]
        ]
        request["messages"][17:17] = [{"role": "system", "content": "Only read from now on."}] * (index >= 8)
    requests.insert(
        3,
        {
            "model": "m",
            "messages": [{"role": "system", "content": "Give a title."}, user("a"), assistant("b"), user("c")],
        },
    )
    return talks.write(tmp_path / "r.jsonl", requests)


def causes(result):
    return {turn["index"]: turn["cause"] for turn in result["requests"] if turn["outcome"] == "break"}


def test_ollamas_template_breaks_what_the_requests_kept(ollama, eventful):
    assert causes(audited(eventful)) == {5: "tool_list", 7: "effort"}
    before = servers.model_names(ollama)
    result = audited(eventful, "--host", ollama, "--model", "builtin", "--replay")
    assert causes(result) == {5: "tool_list", 7: "effort", 9: "template"}
    turns = result["requests"]
    assert "Only read" in turns[9]["after"] and all(turn["sized_by"] == "scaled" for turn in turns)
    assert turns[7]["seconds"] > 2 * turns[8]["seconds"]
    assert turns[4]["cached_predicted"] < 200 < turns[4]["cached_expected"]  # the title took the only slot
    assert "built-in model" in result["notices"][0] and servers.model_names(ollama) == before


def test_a_replay_keeps_the_options_that_reload_the_model_and_so_proves_no_false_fix(ollama, tmp_path):
    sent = list(conversation(2, system=talks.text(6_000, "head")))
    growing = [request | {"options": {"num_ctx": 12_000 + 100 * index}} for index, request in enumerate(sent)]
    pinned = [request | {"options": {"num_ctx": 12_000}} for request in sent]
    before, after = (
        talks.write(tmp_path / "a.jsonl", growing, "ollama"),
        talks.write(tmp_path / "b.jsonl", pinned, "ollama"),
    )
    gain = audited(before, "--against", after, "--host", ollama, "--model", "builtin", "--replay")["against"]
    assert [(cost["cause"], cost["requests"]) for cost in gain["before"]["causes"]] == [("request_option", 3)]
    assert gain["speedup"] > 3 and gain["after"]["causes"] == []


def test_rendering_keeps_the_recorded_counts(ollama, tmp_path):
    reply = {"prompt_tokens": 27_632, "cached_tokens": 5, "wait_s": 1, "total_s": 2}
    file = talks.write(tmp_path / "r.jsonl", list(conversation(1))[:1], reply=reply)
    (turn,) = audited(file, "--host", ollama, "--model", "builtin")["requests"]
    assert (turn["prompt_tokens"], turn["cached_reported"]) == (27_632, 5)


@pytest.mark.parametrize("flags", [[], ["--cache-ram", "0"]])
def test_llama_server_reports_the_counts_that_we_predict(eventful, flags):
    with servers.llama_server(servers.builtin_gguf(), "-c", "16384", "-np", "1", *flags) as url:
        result = audited(eventful, "--host", url, "--replay")
    assert causes(result) == {5: "tool_list", 7: "tool_result_rewritten"}  # it prints no effort, and moves no note
    for turn in result["requests"]:
        assert abs(turn["cached_predicted"] - turn["cached_reported"]) <= 0.02 * turn["prompt_tokens"] + 1
    assert [turn["index"] for turn in result["requests"] if turn["server_lost"]] == [4] * bool(flags)


def test_a_recording_leaves_this_machine_only_on_the_users_word(ollama, eventful):
    seen = []

    def answer(request):  # a cloud model is known by its tag, and is served through the local Ollama
        seen.append(request.raw)
        return (200, {"details": {}}) if request.path == "/api/show" else fakes.forward(ollama, request)

    with fakes.serving(answer) as shim:
        said = audited(eventful, "--host", shim, "--model", "big:cloud", "--replay", expect=1)
    assert "No prompt was sent" in said and seen and not any(b"Quill" in body for body in seen)
