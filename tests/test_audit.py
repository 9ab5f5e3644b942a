"""Threading, causes and the audit command, on real agents' recordings and on a made-up agent."""

import copy
import json
import random
import tarfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from labutils.common.errors import LabError
from labutils.traffic.audit.auditor import audit
from labutils.traffic.audit.prompt_patterns import shared_length
from labutils.traffic.logs.inputs import read_turns
from labutils.traffic.record import json_files
from support import talks
from support.commands import labutils, pages_of
from support.data import shared, unpacked_data
from support.talks import APIS, assistant, conversation, tool, user


@pytest.fixture(scope="module")
def labelled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recordings")
    with tarfile.open(shared("recordings.tar.xz")) as archive:
        archive.extractall(folder, filter="data")
    return {file: json.loads(file.with_suffix(".labels.json").read_text()) for file in sorted(folder.rglob("*.jsonl"))}


def requests_of(file):
    return [json.loads(line)["request"] for line in file.read_text().splitlines()]


def verdicts(file):
    return [(turn.predecessor, turn.outcome, turn.cause) for turn in audit([file]).turns]


def expected(labels):
    return [(label["predecessor"], label["outcome"], label.get("cause")) for label in labels]


def test_aider_and_codex_are_threaded_and_explained_as_labelled(tmp_path):
    files = sorted(unpacked_data("more-recordings.tar.xz", tmp_path).rglob("*.jsonl"))
    assert len(files) == 5
    for file in files:
        labels, turns = json.loads(file.with_suffix(".labels.json").read_text()), audit([file]).turns
        assert verdicts(file) == expected(labels), file
        assert [turn.summary for turn in turns] == [label["kind"] == "summary" for label in labels]
        if file.stem.startswith("ollama"):
            noted = {"aider": "reloaded", "codex": "provider_rule"}[file.parent.name]
            assert [turn.server_cause for turn in turns] == [noted if "on_ollama" in each else None for each in labels]


def test_real_agents_are_threaded_and_explained_as_labelled(labelled):
    assert sum(map(len, labelled.values())) == 551
    for file, labels in labelled.items():
        assert verdicts(file) == expected(labels), file
        places = [label.get("where", "").removeprefix("reasoning_") or None for label in labels]
        assert [turn.where for turn in audit([file]).turns] == places


@pytest.mark.parametrize("api", APIS)
def test_so_they_are_with_no_headers_and_in_every_api(labelled, api, tmp_path):
    for file, labels in labelled.items():
        assert verdicts(talks.write(tmp_path / "r.jsonl", requests_of(file), api)) == expected(labels), file


def system_with(old, new):
    def change(request):
        assert old in request["messages"][0]["content"]
        request["messages"][0]["content"] = request["messages"][0]["content"].replace(old, new)

    return change


def message_with(index, content):
    return lambda request: request["messages"][index].update(content=content(request["messages"][index]["content"]))


def slice_with(start, stop, *messages):
    return lambda request: request["messages"].__setitem__(slice(start, stop), messages)


def reorder_schema(request):
    schema = request["tools"][1]["function"]["parameters"]
    schema["properties"] = dict(reversed(schema["properties"].items()))


def reorder_arguments(request):
    request["messages"][2]["tool_calls"][0]["function"]["arguments"] = '{"limit":9,"path":"a"}'


def enter_plan_mode(request):
    del request["tools"][0]
    request["messages"][9]["content"] += "\n<note>You are now in plan mode.</note>"


CHANGES = [
    ("model", lambda request: request.update(model="other")),
    ("effort", lambda request: request.update(reasoning_effort="low")),
    ("tool_list", lambda request: request["tools"].append(tool("zip"))),
    ("tool_list", lambda request: request["tools"].reverse()),
    ("key_order", reorder_schema),
    ("date", system_with("Tuesday, 6 October", "Wednesday, 7 October")),
    ("volatile_value", system_with("09:15:02", "09:16:40")),
    ("volatile_value", system_with("7f3a9c2e-1111", "0b1c2d3e-a9f0")),
    ("volatile_value", system_with("used: 4", "used: 5")),
    ("skill_list", system_with("- ship:", "- plot: draws charts\n- ship:")),
    ("skill_list", system_with("a release\n", "a release\n- test: runs tests\n")),
    ("instructions_file", system_with("2 spaces", "4 spaces")),
    ("instructions_file", system_with("2 spaces.\n", "2 spaces.\nNever push.\n")),
    ("mode_switch", system_with("Be brief.", "Be brief.\nPlan mode is active: change no file.")),
    ("mode_switch", enter_plan_mode),
    ("mode_switch", system_with("2 spaces.\n", "2 spaces.\n\nYou are in plan mode. Write only to PLAN.md\n")),
    ("volatile_value", system_with("id: q7k", "id: z2m")),
    ("system_prompt_edit", system_with("Be brief.", "Explain at length.")),
    ("system_prompt_edit", system_with("You are Quill", "XYou are Quill")),
    ("tool_result_rewritten", message_with(3, lambda text: "[old output cleared]")),
    ("tool_result_rewritten", message_with(7, lambda text: text[:40])),
    ("sliding_window", slice_with(1, 5)),
    ("sliding_window", slice_with(2, 6)),
    ("compaction", slice_with(1, 6)),
    ("key_order", reorder_arguments),
    (
        "compaction",
        slice_with(1, 9, user("Here is a summary of the conversation so far: a was read."), assistant("ok")),
    ),
    ("history_edit", message_with(5, lambda text: "Do something else, please.")),
    ("history_edit", message_with(1, lambda text: f"{text} and hurry")),
    ("history_edit", message_with(4, lambda text: "Another answer.")),
]


@pytest.mark.parametrize("api", APIS)
def test_each_cause_is_found_in_an_agent_that_no_rule_was_written_for(api, tmp_path):
    for number, (cause, change) in enumerate(CHANGES):
        requests = [copy.deepcopy(request) for request in conversation(4)]
        for request in requests[4:]:
            change(request)
        follow_ups = [(index - 1, *(("break", cause) if index == 4 else ("append", None))) for index in range(1, 8)]
        assert verdicts(talks.write(tmp_path / "r.jsonl", requests, api))[1:] == follow_ups, (number, cause)


@pytest.mark.parametrize("shape", ["inside", "apart", "system"])
def test_a_reminder_that_moves_to_the_newest_message_breaks_every_turn(shape, tmp_path):
    requests = [copy.deepcopy(request) for request in list(conversation(4))[::2]]
    for request in requests:
        reminder = "<todo>Keep your list up to date, and say when done.</todo>"
        if shape == "inside":
            request["messages"][-1]["content"] += f"\n{reminder}"
        else:
            request["messages"].append({"role": "user" if shape == "apart" else "system", "content": reminder})
    found = verdicts(talks.write(tmp_path / "r.jsonl", requests))
    assert found[1:] == [(index, "break", "reminder_removed") for index in range(3)]


def test_a_compaction_that_first_differs_in_a_timestamp_is_still_one(tmp_path):
    def after(clock, *rest):
        opening = [user(f"What was done? Time: {clock}"), assistant("Files were read.")]
        return last | {"messages": [last["messages"][0], *opening, *rest]}

    *_, last = conversation(3)
    requests = [after("09:00:01", *last["messages"][1:]), after("09:30:00", user("Go on."))]
    assert verdicts(talks.write(tmp_path / "r.jsonl", requests))[1] == (0, "break", "compaction")


def last_change(requests, tmp_path, api="chat"):
    return verdicts(talks.write(tmp_path / "r.jsonl", requests, api))[-1]


@pytest.mark.parametrize("api", APIS)
def test_thinking_that_is_taken_out_is_named(api, tmp_path):
    requests = [copy.deepcopy(request) for request in conversation(3)]
    for request in requests[1:-1]:
        request["messages"][2]["reasoning_content"] = talks.text(80, "thought")
    assert last_change(requests, tmp_path, api) == (4, "break", "thinking_removed")


@pytest.mark.parametrize("index", [1, 3])
@pytest.mark.parametrize("note", ["", " [image removed]"])
def test_a_picture_that_is_taken_out_is_named_in_a_question_or_a_result(index, note, tmp_path):
    requests = [copy.deepcopy(request) for request in conversation(3)]
    for request in requests[1:]:
        picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
        ending = {"type": "text", "text": note} if request is requests[-1] else picture
        message_with(index, lambda text, ending=ending: [{"type": "text", "text": text}, ending])(request)
    assert last_change(requests, tmp_path) == (4, "break", "picture_removed")


@pytest.mark.parametrize("shape", ["inside", "apart", "fetched anew"])
def test_a_document_that_rides_on_the_newest_question_is_moved_text(shape, tmp_path):
    history, requests = [{"role": "system", "content": "Answer."}], []
    for turn in range(4):
        question = talks.text(15, turn)
        document = f"Use these sources for the answer:\n{talks.text(500, turn if shape == 'fetched anew' else 'a')}"
        asked = [user(document), user(question)] if shape == "apart" else [user(f"{document}\n{question}")]
        requests.append({"model": "m", "messages": history + asked})
        history = [*history, user(question), assistant(talks.text(30, (turn, "a")))]
    found = verdicts(talks.write(tmp_path / "r.jsonl", requests))
    assert found[1:] == [(index, "break", "moved_text") for index in range(3)]


@pytest.mark.parametrize("wrapper", ["", "Classify the following review as good or bad, in one word only: "])
@pytest.mark.parametrize("drawn", [False, True])
def test_calls_that_share_only_examples_are_independent(wrapper, drawn, tmp_path):
    examples = [[user(wrapper + talks.text(8, n)), assistant(["good", "bad"][n % 2])] for n in range(6)]
    requests = []
    for call in range(20):
        shown = random.Random(call).sample(examples, 3) if drawn else examples
        asked = user(wrapper + talks.text(8, (call, "new")))
        requests.append({"model": "m", "messages": [*(message for pair in shown for message in pair), asked]})
    assert set(verdicts(talks.write(tmp_path / "r.jsonl", requests))) == {(None, "start", None)}


def test_conversations_that_share_a_greeting_are_independent(tmp_path):
    greeting = [user("hi"), assistant("Hello! How can I help?")]
    requests = [
        request | {"messages": [request["messages"][0], *greeting, *request["messages"][1:]]}
        for seed in range(3)
        for request in conversation(2, seed)
    ]
    found = verdicts(talks.write(tmp_path / "r.jsonl", requests))
    assert found == [(index - 1, "append", None) if index % 4 else (None, "start", None) for index in range(12)]


def test_a_transcript_in_one_text_is_linked_but_calls_from_one_template_are_not(tmp_path):
    def outcomes(prompts):
        lines = [json.dumps({"path": "/api/generate", "request": {"prompt": prompt}}) for prompt in prompts]
        (tmp_path / "r.jsonl").write_text("\n".join(lines))
        return [(turn.outcome, turn.cause) for turn in audit([tmp_path / "r.jsonl"]).turns][1:]

    rules = talks.text(300, "rules")
    grown = [rules + "".join(f"\nUser: {talks.text(40, n)}\nAgent:" for n in range(size)) for size in range(1, 5)]
    assert outcomes(grown) == [("append", None)] * 3
    assert outcomes(f"Day: 2026-10-0{n + 1}\n{text}" for n, text in enumerate(grown)) == [("break", "date")] * 3
    assert outcomes(f"{rules}\nText: {talks.text(9, n)}\nLabel:" for n in range(4)) == [("start", None)] * 3
    assert outcomes(f"Text: {talks.text(9, n)}\n{rules}" for n in range(4)) == [("start", None)] * 3


@pytest.mark.parametrize("role", ["You are the memory extraction subagent.", "You review the work of another agent."])
def test_a_sub_agent_that_borrows_the_history_is_not_threaded_into_its_parent(role, tmp_path):
    requests = []
    for request in list(conversation(4))[::2]:
        borrowed = [*request["messages"][1:], assistant("Done."), user(f"Look at the above. {talks.text(30, 'task')}")]
        side = {"model": "m", "messages": [{"role": "system", "content": role}, *borrowed], "tools": [tool("note")]}
        requests += [request, side | {"reasoning_effort": "high"}]
    found = verdicts(talks.write(tmp_path / "r.jsonl", requests))
    assert found[2::2] == [(index, "append", None) for index in (0, 2, 4)]
    assert [outcome for _, outcome, _ in found[1::2]] == ["start"] * 4


def test_markers_parts_and_key_order_outside_a_schema_break_nothing(tmp_path):
    requests = [copy.deepcopy(request) for request in conversation(3)]
    for request in requests[::2]:
        for marked in [request["messages"][0], request["messages"][-1]]:
            marked["content"] = [{"type": "text", "text": marked["content"], "cache_control": {"type": "ephemeral"}}]
        request["tools"][-1]["cache_control"] = {"type": "ephemeral"}
        request["messages"] = [
            dict(reversed(message.items())) | {"content": message["content"] or ""} for message in request["messages"]
        ]
    assert [outcome for _, outcome, _ in verdicts(talks.write(tmp_path / "r.jsonl", requests))] == [
        "start",
        *["append"] * 5,
    ]


@given(st.randoms(use_true_random=False), st.integers(2, 5))
def test_interleaved_conversations_of_one_agent_come_apart(tmp_path_factory, shuffle, count):
    owners = [owner for owner in range(count) for _ in range(6)]
    shuffle.shuffle(owners)
    sources = [conversation(3, seed) for seed in range(count)]
    requests, truth, last = [], [], {}
    for owner in owners:
        request = next(sources[owner])
        for _ in range(1 + (shuffle.random() < 0.2)):  # a retry
            truth.append((last.get(owner), "append" if owner in last else "start", None))
            last[owner] = len(requests)
            requests.append(request)
        if len(request["messages"]) == 2:
            requests.append(
                {"model": "m", "messages": [{"role": "system", "content": "Give a title."}, request["messages"][1]]}
            )
            truth.append((None, "start", None))
    assert verdicts(talks.write(tmp_path_factory.getbasetemp() / "mixed.jsonl", requests)) == truth


@given(st.binary(max_size=30), st.binary(max_size=9), st.binary(max_size=9))
def test_the_shared_length_is_that_of_the_common_prefix(head, one, other):
    length = shared_length(head + one, head + other)
    assert length >= len(head) and (head + one)[:length] == (head + other)[:length]
    assert length == len(head) + min(len(one), len(other)) or (head + one)[length] != (head + other)[length]


def test_lost_and_uncached_tokens_are_kept_apart(tmp_path):
    *requests, last = conversation(12, words=400)
    summary = user("<summary>The conversation so far read a file twelve times.</summary>")
    turn = audit(
        [talks.write(tmp_path / "r.jsonl", [*requests, last | {"messages": [last["messages"][0], summary]}])]
    ).turns[-1]
    history_bytes = sum(len(message["content"] or "") for message in requests[-1]["messages"][1:])
    assert turn.cause == "compaction" and turn.uncached_tokens == pytest.approx(21, abs=2)
    assert turn.lost_tokens == pytest.approx(history_bytes / 4, rel=0.08)


def test_files_as_they_are_really_saved_read_alike(tmp_path):
    clean = talks.write(tmp_path / "clean.jsonl", conversation(3))
    messy, lines = tmp_path / "messy.jsonl", clean.read_bytes().splitlines()
    messy.write_bytes(b"\xef\xbb\xbf" + b"\r\n\r\n  \r\n".join(lines) + b"\r\n" + lines[-1][:200])
    found = audit([messy])
    assert verdicts(messy) == verdicts(clean) and not found.damaged
    assert found.notices == ["messy.jsonl, line 17 is left out: it is cut off."]

    messy.write_bytes(b"\n".join(lines).replace(b"Be brief.", rb"half an emoji \ud83d"))
    assert verdicts(messy) == verdicts(clean)

    folder = tmp_path / "ollama-request-logs-1"
    folder.mkdir()
    for number, request in enumerate(requests_of(clean)):
        name = f"20261006T0915{number:02d}.123456789Z-{number:06d}_v1_chat_completions"
        (folder / f"{name}_body.json").write_text(json.dumps(request, indent=1))
        (folder / f"{name}_request.sh").write_text("curl")
    assert verdicts(folder) == verdicts(clean)
    assert audit([folder]).turns[1].time_s == pytest.approx(1791278101.123)


def test_bad_lines_are_named_and_cost_only_themselves(tmp_path, monkeypatch):
    good = talks.write(tmp_path / "r.jsonl", conversation(1)).read_text().splitlines()
    nested = [
        '{"request": {"messages": [{"role": "user", "content": %s}]}}' % ("[" * n + "]" * n) for n in (200, 10**5)
    ]
    bad = [
        "not json",
        "[1]",
        '{"a": 1}',
        '{"request": {"messages": [5]}}',
        good[0][:99],
        *nested,
        good[0] + " " * 10**6,
    ]
    (tmp_path / "r.jsonl").write_text("\n".join([good[0], *bad, good[1], ""]))
    monkeypatch.setattr(json_files, "MAX_RECORD_BYTES", 400_000)
    found = audit([tmp_path / "r.jsonl"])
    assert [turn.line for turn in found.turns] == [1, 10] and found.damaged
    assert [notice.split(" is left")[0] for notice in found.notices] == [f"r.jsonl, line {n}" for n in range(2, 10)]
    assert all("limit" in notice for notice in found.notices[-3:])

    (tmp_path / "r.jsonl").write_text('{"format": 2, "request": 5}\n')
    with pytest.raises(LabError, match="format 2"):
        audit([tmp_path / "r.jsonl"])


def test_the_command_prints_json_fails_on_a_break_and_keeps_prompts_out_of_its_pdf(tmp_path):
    hostile = '#read("/etc/passwd") <b>$x$ \x1b[2J'
    requests = [copy.deepcopy(request) for request in conversation(2)]
    system_with("Be brief.", hostile)(requests[3])
    file = talks.write(tmp_path / "my agent.jsonl", requests)
    done = labutils("audit", "--report", file, "--json", "--fail-on-break", cwd=tmp_path, expect=1)
    result = json.loads(done.stdout)
    assert [[turn[name] for name in ("index", "predecessor", "outcome", "cause")] for turn in result["requests"]] == [
        [0, None, "start", None],
        [1, 0, "append", None],
        [2, 1, "append", None],
        [3, 2, "break", "system_prompt_edit"],
    ]
    assert [(row["follow_ups"], row["big_breaks"]) for row in result["by_depth"]] == [(3, 1), (0, 0), (0, 0), (0, 0)]
    text = " ".join(pages_of(next(tmp_path.glob("reports/audit-*.pdf"))))
    assert "system_prompt_edit" in text and "estimated" in text and "passwd" not in text

    done = labutils("audit", file, "--report", "quoted.pdf", "--show-text", cwd=tmp_path)
    assert "\x1b" not in done.stdout and "Causes, costliest first" in done.stdout
    assert '#read("/etc/passwd")' in " ".join(pages_of(tmp_path / "quoted.pdf"))
    labutils("audit", talks.write(file, requests[:3]), "--fail-on-break", cwd=tmp_path)


def test_a_long_window_that_slides_every_turn_is_one_conversation(tmp_path):
    requests = list(conversation(40, seed=random.Random(0).random()))[1::2]
    slid = [request | {"messages": [request["messages"][0], *request["messages"][1:][-19:]]} for request in requests]
    found = verdicts(talks.write(tmp_path / "r.jsonl", slid))
    assert found[5:] == [(index, "break", "sliding_window") for index in range(4, 39)]


@pytest.mark.parametrize("kept", [3, 4])
def test_a_window_of_one_exchange_is_still_one_conversation(kept, tmp_path):
    history = [(user, assistant)[at % 2](talks.text(20, at)) for at in range(11)]
    system = {"role": "system", "content": "Be brief."}
    requests = [{"model": "m", "messages": [system, *history[:end][-kept:]]} for end in range(3, 12, 2)]
    found = verdicts(talks.write(tmp_path / "r.jsonl", requests))
    assert found[1:] == [(index, "break", "sliding_window") for index in range(4)]


def test_recordings_join_the_table_of_turns_unless_they_are_scripted(tmp_path):
    files = [talks.write(tmp_path / f"{seed}.jsonl", conversation(2, seed)) for seed in range(2)]
    table = read_turns(files)
    assert table.conversation.tolist() == [0] * 4 + [4] * 4 and (table.outcome == "append").sum() == 6
    (tmp_path / "agent.json").touch()
    with pytest.raises(LabError, match="make agents"):
        read_turns([tmp_path])
