"""The logs that agents keep of themselves, other tools' captures, and that nothing private leaves either."""

import base64
import gzip
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from labutils.common.errors import LabError
from labutils.traffic.audit.auditor import audit
from labutils.traffic.logs import breakdowns, load_log_tables, names, read_turns
from labutils.traffic.logs.inputs import read_inputs
from labutils.traffic.logs.turns import turns_table
from support import fakes, logs, talks
from support.agent_logs import AGENTS, STORY, claude_code, codex, pi, stamp, write
from support.commands import SMALL, labutils, pages_of
from support.data import unpacked_data
from support.runs import contents, own_copy_of_the_reference, run_notebook, shipped

MARKER = "PRIVATE-MARKER"
NO_HOMES = dict.fromkeys(["CLAUDE_CONFIG_DIR", "CODEX_HOME", "PI_CODING_AGENT_DIR"], "no such folder")
SENT = [(prompt, cached) for _, prompt, cached, _ in STORY if prompt]


def counts(table):
    return list(zip(table.prompt_tokens, table.cached_tokens, strict=True))


def test_real_logs_give_the_independent_counts(tmp_path):
    folder = unpacked_data("agent-logs.tar.xz", tmp_path)
    expected = {
        "claude-code-old": [197, 4_274_793, 4_075_332],
        "pi": [910, 103_909_434, 97_923_144],
        "openrouter.csv": [68, 3_674_840, 1_251_238],
        "claude-code": [27, 402_019, 363_384],
        "codex-on-ollama": [5, 70_742, None],
        "qwen-code-on-ollama": [3, 96_756, None],
    }
    for name, numbers in expected.items():
        totals = json.loads(breakdowns.totals(read_turns([folder / name])).to_json())
        assert [totals[key] for key in ("requests", "prompt_tokens", "cached_tokens")] == numbers, name
    assert len(read_turns([folder])) == sum(numbers[0] for numbers in expected.values())
    models = breakdowns.by_model(read_turns([folder / "openrouter.csv"])).set_index("prompt_tokens")
    assert models.cached_tokens[848_752] == 0


@pytest.mark.parametrize("agent", [*AGENTS, "an older Codex"])
def test_each_reply_counts_once_and_each_break_has_its_reason(tmp_path, agent):
    writer, home = AGENTS.get(agent, (lambda: codex(old=True), "old"))
    found = read_inputs([write(tmp_path / home / "log.jsonl", writer())])
    (table,) = found.tables
    assert counts(table) == SENT and set(table.client) == {agent.removeprefix("an older ")}
    assert table.outcome.tolist() == ["start", "append", "break", "break", "break", "append"]
    assert table.cause.dropna().tolist() == ["idle", "compaction", "model change"]
    # To an older Codex, a request with no tokens is only its last count again.
    assert ["had no tokens" in notice for notice in found.notices] == [True] * (agent in AGENTS)
    assert breakdowns.costliest_breaks(table).iloc[0][["reread_tokens", "pause_s"]].tolist() == [11_000, 890]


@pytest.mark.parametrize("order", ["ab", "ba"])
def test_a_resumed_log_repeats_nothing_and_goes_on_where_the_first_ended(tmp_path, order):
    first = list(claude_code())
    write(tmp_path / f"{order[0]}.jsonl", first)
    write(tmp_path / f"{order[1]}.jsonl", [*first, *claude_code([(940, 8_000, 7_000, "")], name="resumed")])
    found = read_inputs([tmp_path])
    assert counts(found.tables[0]) == [*SENT, (8_000, 7_000)] and found.tables[0].predecessor.iloc[-1] == 5
    assert "forked conversation does: 6" in found.notices[0]


@pytest.mark.parametrize(("order", "old"), [("ab", False), ("ab", True), ("ba", True)])
def test_a_fork_of_codex_counts_what_it_copied_once_and_a_twin_counts_again(tmp_path, order, old):
    fork = list(
        codex([(seconds + 5_000, *rest) for seconds, *rest in STORY] + [(6_000, 8_000, 7_000, "")], "fork", old=True)
    )
    fork[0]["payload"]["forked_from_id"] = "parent"
    parent = write(tmp_path / f"{order[0]}.jsonl", codex(name="parent", old=old))
    table = read_turns([write(tmp_path / f"{order[1]}.jsonl", fork).parent])
    assert counts(table) == [*SENT, (8_000, 7_000)] and table.time_s[0] == 1_790_000_000
    twin = write(tmp_path / "twin.jsonl", codex(name="twin", old=old))
    assert counts(read_turns([parent, twin])) == SENT * 2


@pytest.mark.parametrize("is_named", [False, True])
def test_sub_agents_that_run_at_once_are_conversations_of_their_own(tmp_path, is_named):
    def thread(name, size, **more):
        story = [(turn, size + 500 * turn, (size + 500 * turn - 500) * (turn > 0), "") for turn in range(4)]
        return claude_code(story, name, sessionId="one", **more)

    helpers = [
        thread(name, size, isSidechain=True, agentId=name * is_named) for name, size in [("a", 2_000), ("b", 30_000)]
    ]
    mixed = [line for lines in zip(thread("main", 9_000), *helpers, strict=True) for line in lines]
    table = read_turns([write(tmp_path / "log.jsonl", mixed)])
    assert table.conversation.nunique() == 3 and table.outcome.value_counts().to_dict() == {"append": 9, "start": 3}


def test_a_replys_last_line_counts_and_an_id_that_recurs_is_another_reply(tmp_path):
    lines = list(claude_code([(turn, 9_000 + turn, 8_000, "") for turn in range(4)]))
    replies = [line["message"] for line in lines if line["type"] == "assistant"]
    replies[0]["usage"], replies[2]["usage"], replies[5]["usage"] = {"input_tokens": 0}, {"input_tokens": 7}, {}
    replies[6]["id"] = replies[7]["id"] = replies[0]["id"]
    found = read_inputs([write(tmp_path / "log.jsonl", lines)])
    assert counts(found.tables[0]) == [(9_000 + turn, 8_000) for turn in range(4)] and found.notices == []


def test_a_change_of_effort_and_the_servers_own_reason_are_named(tmp_path):
    lines = list(
        claude_code([(0, 9_000, 0, ""), (1, 9_100, 0, ""), (2, 9_200, 0, ""), (3, 9_300, 0, "")], effort="low")
    )
    for line in lines[3:]:
        line["effort"] = "high"
    lines[7]["message"]["diagnostics"] = {"cache_miss_reason": {"type": "tools_changed"}}
    lines[10]["message"]["diagnostics"] = {"cache_miss_reason": {"type": MARKER}}
    table = read_turns([write(tmp_path / "log.jsonl", lines)])
    assert table.cause.tolist() == [None, "effort change", "tool change", None] and table.outcome[3] == "break"


def test_zero_from_a_server_that_gives_no_count_is_not_zero_cached(tmp_path):
    def talk(name, began, cached, model):
        write(
            tmp_path / "logs" / f"{name}.jsonl",
            pi([(began, 900, 0, ""), (began + 1, 990, cached, "")], name, model=model),
        )

    talk("a never", 0, 0, "local")
    silent = labutils("audit", "logs", "--fail-on-break", cwd=tmp_path, expect=2).stdout
    assert "Cached tokens: not reported" in silent and "%" not in silent and "cannot show a break" in silent
    talk("b before the upgrade", 10, 0, "upgraded")
    talk("c after it", 20, 900, "upgraded")
    talk("d a true miss", 30, 0, "upgraded")
    assert read_turns([tmp_path / "logs"]).outcome[1::2].tolist() == ["unknown", "unknown", "append", "break"]


def test_untidy_logs_lose_only_their_bad_lines_and_say_so(tmp_path):
    lines = [json.dumps(line) for line in claude_code(text="half an emoji \ud83d")]
    odd = ['{"type": "assistant", "message": "an error"}', '{"type": "progress", "message": [1]}', "", "\0\0"]
    text = "\ufeff" + "\r\n".join([*lines[:4], *odd, *lines[4:], lines[-1][:80]])
    (tmp_path / "project/tool-results").mkdir(parents=True)
    (tmp_path / "project/log.jsonl.gz").write_bytes(gzip.compress(text.encode()))
    write(tmp_path / "project/empty.jsonl", [{"type": "summary", "leafUuid": "a"}])
    (tmp_path / "project/tool-results/usage.json").write_text('[{"prompt_tokens": 5, "cached_tokens": 1}]')
    found = read_inputs([tmp_path])
    assert len(found.tables) == 1 and counts(found.tables[0]) == SENT
    assert "were damaged: 1" in " ".join(found.notices) and "cut off: 1" in " ".join(found.notices)


@pytest.fixture
def home(tmp_path):
    """Every agent's logs in their usual place, with the marker in each text field and folder name."""
    for number, (writer, folder) in enumerate(AGENTS.values()):
        model = f"{MARKER}/claude-opus-4-{MARKER}" if number % 2 else MARKER
        lines = writer(name=f"{MARKER}-{number}", text=MARKER, model=model)
        write(tmp_path / "home" / folder / MARKER / f"{MARKER}.jsonl", lines)
    return tmp_path / "home"


def test_my_logs_are_found_and_named_and_never_read_unasked(home, tmp_path):
    env = NO_HOMES | {"HOME": str(home)}
    assert "--my-logs" in labutils("audit", cwd=tmp_path, env=env, expect=1).stderr
    done = labutils("audit", "--my-logs", "--json", cwd=tmp_path, env=env)
    assert json.loads(done.stdout)["totals"]["requests"] == len(AGENTS) * len(SENT)
    assert all(f"Read 1 {agent} log at {home / folder}" in done.stderr for agent, (_, folder) in AGENTS.items())
    assert (
        "no logs in" in labutils("audit", "--my-logs", cwd=tmp_path, env=env | {"HOME": str(tmp_path)}, expect=1).stderr
    )


@pytest.fixture
def marked_exports(tmp_path):
    log = logs.planted(12, 5)[0]
    private = {name: MARKER + log[name].astype(str) for name in ("conversation", "account", "model", "effort")}
    clients = log.client.map({"Pi": f"pi/1.0 ({MARKER}@example.com)", "OpenCode": MARKER}).fillna(f"{MARKER}/2")
    log = log.assign(**private, client=clients, input=MARKER, status=MARKER, **{MARKER: MARKER})
    (tmp_path / MARKER).mkdir()
    log[:30].to_csv(tmp_path / MARKER / f"{MARKER}.csv", index=False)
    log[30:].to_json(tmp_path / MARKER / f"{MARKER}.json", orient="records", date_format="iso")
    return tmp_path / MARKER


def assert_private(text):
    assert "private" not in text.lower().replace("might be private", "") and "example.com" not in text


def test_no_text_of_a_log_reaches_an_audits_report(home, marked_exports, tmp_path):
    labutils("audit", home, marked_exports, "--report", "out.pdf", cwd=tmp_path)
    text = " ".join(pages_of(tmp_path / "out.pdf"))
    assert_private(text)
    assert all(part in text for part in ["claude-opus-4", "model 1", "Input not cached: Pi", "idle for 14.8 minutes"])


@pytest.mark.slow
def test_notebook_09_sets_the_users_figures_beside_the_others_and_keeps_no_text(home, marked_exports, tmp_path):
    run = own_copy_of_the_reference(tmp_path / "run")
    talks.write(
        marked_exports / f"{MARKER}.jsonl", talks.conversation(2, system=MARKER), headers={"user-agent": MARKER}
    )
    shown = run_notebook(shipped("09_real_traces"), tmp_path, run_dir=str(run), logs=[str(home), str(marked_exports)])
    beside = (run / "tables/09_real_traces-beside.csv").read_text().splitlines()
    assert beside[0] == 'Measure,"Article 2, published","Traces, expected",Your logs'
    assert beside[1].startswith('Input not cached,"1.6% to 11.1%, by agent",3.74%') and "unknown" not in beside[1]
    assert "had no tokens" in shown and MARKER not in shown
    assert not [name for name, content in contents(run).items() if MARKER.lower().encode() in content.lower()]


def test_a_bad_log_stops_a_study_at_its_start_and_is_never_quoted(tmp_path):
    log = tmp_path / f"{MARKER}.csv"
    log.write_text(f"conversation,time,prompt_tokens,cached_tokens\na,1,{MARKER} text,0\n")
    with fakes.serving(lambda request: pytest.fail("a server was asked")) as url:
        done = labutils("study", "--host", url, *SMALL, "--logs", log, "--run", "run", cwd=tmp_path, expect=1)
    assert "row 2, prompt tokens" in done.stderr and " text" not in done.stderr and not (tmp_path / "run").exists()
    with pytest.raises(LabError, match=r"^The logs cannot be read\. Give them to `labutils audit`[a-z ,]*\.$"):
        load_log_tables(None, [log])


@given(
    st.text("abcdefghijklmnopqrstuvwxyz", min_size=12) | st.integers(300_000, 9_999_999).map(str),
    st.sampled_from(["{}", "gpt-4o-{}", "ft:gpt-4o:{}", "{}/qwen3", "pi {}", "pi@{}"]),
)
def test_no_unknown_word_of_a_name_is_published(secret, layout):
    name = layout.format(secret)
    table = turns_table(prompt_tokens=[1], client=[name], model=[name], conversation=[name])
    assert secret not in names.with_public_names(table).to_csv(header=False)


@pytest.mark.parametrize(
    "model", ["claude-sonnet-4-20250514", "gpt-5.1-codex", "qwen3:4b", "llama3.2:1b", "gpt-oss:20b", "o3-mini"]
)
def test_a_well_known_model_keeps_its_name(model):
    assert names.with_public_names(turns_table(prompt_tokens=[1], model=[f"provider/{model}"])).model[0] == model


def captured(layout, number, request):
    usage = {"input_tokens": 3, "cache_read_input_tokens": 700 * number, "cache_creation_input_tokens": 900}
    event = {"type": "message_start", "message": {"id": MARKER, "usage": usage}}
    stream, url = f"event: message_start\ndata: {json.dumps(event)}\n\n", f"https://{MARKER}/v1/messages?key={MARKER}"
    if layout == "har":
        sent = {"method": "POST", "url": url, "headers": [{"name": "Cookie", "value": MARKER}]}
        content = {"text": base64.b64encode(stream.encode()).decode(), "encoding": "base64"}
        sent["postData"] = {"text": json.dumps(request)}
        return {"startedDateTime": stamp(number), "request": sent, "response": {"status": 200, "content": content}}
    sent = {"method": "POST", "headers": {"user-agent": MARKER}, "body": request}
    if layout == "claude-trace":
        sent |= {"url": url, "timestamp": 1_790_000_000 + number}
        return {"request": sent, "response": {"status_code": 200, "body": None, "body_raw": stream}}
    reply = {"status": 200, "body": {"type": "message", "usage": usage}}
    return {"timestamp": stamp(number), "request": sent | {"path": "/v1/messages"}, "response": reply}


@pytest.mark.parametrize("layout", ["har", "claude-trace", "claude-tap", "array.gz"])
def test_other_tools_captures_are_audited_like_our_recordings(tmp_path, layout):
    requests = list(talks.conversation(2, system=f"{MARKER} {talks.SYSTEM}"))
    requests[-1] = requests[-1] | {"tools": requests[-1]["tools"][1:]}
    requests = [talks.as_anthropic(request)[1] | {"model": MARKER} for request in requests]
    records = [captured(layout, number, request) for number, request in enumerate(requests)]
    file = tmp_path / f"{MARKER}.{layout}"
    if layout == "har":
        picture = {"request": {"method": "GET", "url": "https://example.com/a.png"}, "response": {"status": 0}}
        file.write_text(json.dumps({"log": {"version": "1.2", "entries": [picture, *records]}}, indent=2))
    elif layout == "array.gz":
        file.write_bytes(gzip.compress(json.dumps(records).encode()))
    else:
        write(file, [*records, {"request": {"headers": MARKER}}])
    assert read_inputs([file]).recorded == [file]
    turns = audit([file]).turns
    assert [turn.cause for turn in turns] == [None] * (len(requests) - 1) + ["tool_list"]
    assert [turn.cached_reported for turn in turns] == [700 * number for number in range(len(requests))]
    assert turns[1].time_s - turns[0].time_s == 1 and turns[1].seconds is None
    has_a_bad_line = layout.startswith("claude")
    labutils("audit", file, "--report", "out.pdf", cwd=tmp_path, expect=2 if has_a_bad_line else 0)
    text = " ".join(pages_of(tmp_path / "out.pdf"))
    assert ("File 1, line" in text) == has_a_bad_line
    assert_private(text)


def test_a_prompt_too_short_for_anthropic_to_cache_is_put_down_to_that_rule(tmp_path):
    records = [captured("claude-tap", 0, talks.as_anthropic(request)[1]) for request in talks.conversation(1)]
    for tokens, is_short in [(900, True), (9_000, False)]:
        for record in records:
            record["response"]["body"]["usage"] |= {"input_tokens": tokens, "cache_creation_input_tokens": 0}
        assert (audit([write(tmp_path / "a.jsonl", records)]).turns[1].server_detail == "minimum") == is_short


def test_each_request_on_one_websocket_is_audited(tmp_path):
    sent = [talks.as_responses(request)[1] | {"type": "response.create"} for request in talks.conversation(1)]
    done = [
        {"type": "response.completed", "response": {"usage": {"input_tokens": 2_000 + n}}} for n in range(len(sent))
    ]
    request = {"method": "WEBSOCKET", "path": "/v1/responses", "body": sent[-1], "ws_events": sent}
    file = write(tmp_path / "a.jsonl", [{"request": request, "response": {"status": 101, "ws_events": done}}])
    assert [turn.prompt_tokens for turn in audit([file]).turns] == [2_000, 2_001]


def test_a_capture_that_is_cut_off_is_called_that(tmp_path):
    (tmp_path / "a.har").write_text('{"log": {"entries": [{"request": ')
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(b'{"request": {}}\n' * 9)[:-9])
    for name, message in [("a.har", "HAR file, but is cut off"), ("a.jsonl.gz", "not a whole gzip file")]:
        with pytest.raises(LabError, match=message):
            read_turns([tmp_path / name])
