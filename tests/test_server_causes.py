"""What the server did, and why: on made-up replies, on cases from public bug reports, and on a real llama-server."""

import copy
import json
import os
import random
import re
import subprocess
import sys
from collections import Counter

import pytest
import requests
from hypothesis import given
from hypothesis import strategies as st

from labutils.traffic.audit.auditor import audit
from labutils.traffic.audit.findings.against import gain_between, gain_lines
from labutils.traffic.audit.findings.costs import charges_of, costs_by_cause, totals_of
from labutils.traffic.audit.prompt_patterns import shared_length
from labutils.traffic.record.proxy import recording
from support import servers, talks
from support.commands import labutils, pages_of
from support.data import unpacked_data
from support.recorded import ALL_CLEAR, recorded, said, tokens_in, without_count
from support.talks import TITLE, assistant, conversation, tool, user

OLLAMA = {"kind": "ollama", "version": "0.24.0", "context": 32_768}


def turns_of(count=3, **more):
    """Requests of about 3,000 tokens, that grow by a few hundred."""
    return [copy.deepcopy(request) | more for request in conversation(count, system=talks.SYSTEM * 12, words=250)]


def losses(found):
    return {turn.index: turn.server_cause for turn in found.turns if turn.server_cause}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "r.jsonl"


REPLY_SHAPES = {
    "count": None,
    "time": without_count,
    "null": lambda i, r: (
        r | {"cached_tokens": r["cached_tokens"] or None, "fields": {"usage.prompt_tokens_details": None}}
    ),
    "absent": lambda index, reply: reply | {"cached_tokens": reply["cached_tokens"] or None},
}


@pytest.mark.parametrize("shape", REPLY_SHAPES)
@given(missed=st.sets(st.integers(1, 5)))
def test_the_all_clear_comes_exactly_when_no_follow_up_missed(tmp_path_factory, shape, missed):
    found = recorded(tmp_path_factory.getbasetemp() / "r.jsonl", turns_of(), missed=missed, reply=REPLY_SHAPES[shape])
    assert (ALL_CLEAR in said(found)) == (not missed)
    assert losses(found) == dict.fromkeys(missed, "unknown")
    totals = totals_of(found.turns, costs_by_cause(found.turns))
    assert totals.unexplained_tokens == totals.extra_tokens == sum(found.turns[at - 1].prompt_tokens for at in missed)


def test_with_no_evidence_it_says_what_was_not_checked(file):
    instant = {"cached_tokens": None, "wait_s": 0.01, "total_s": 0.01}
    for found in (audit([talks.write(file, turns_of())]), recorded(file, turns_of(), reply=lambda i, r: r | instant)):
        assert ALL_CLEAR not in said(found)
        assert "Not checked: whether the server kept its cache in 5 of 5 follow-ups (requests 1 to 5)" in said(found)
    assert "Not checked: whether the cache works" in said(recorded(file, turns_of()[:1]))


@given(seconds=st.lists(st.floats(0.001, 0.03), min_size=6, max_size=6), size=st.sampled_from([1, 12, 150]))
def test_a_server_that_answers_everything_at_once_shows_no_hit_and_hides_no_break(tmp_path_factory, seconds, size):
    def at_once(index, reply):
        return without_count(index, reply) | {"wait_s": seconds[index], "total_s": seconds[index]}

    sent = [copy.deepcopy(request) for request in conversation(3, system=talks.SYSTEM * size, words=250)]
    for request in sent[4:]:
        request["messages"][0]["content"] = f"Be kind. {request['messages'][0]['content']}"
    turns = recorded(tmp_path_factory.getbasetemp() / "r.jsonl", sent, reply=at_once).turns
    assert turns[4].outcome == "break" and not any(turn.checked_by for turn in turns)


def test_zeros_are_believed_unless_the_times_show_hits(file):
    assert len(losses(recorded(file, turns_of(), "responses", missed=range(6)))) == 5
    found = recorded(file, turns_of(), "responses", missed=[3], reply=lambda i, reply: reply | {"cached_tokens": 0})
    assert losses(found) == {3: "unknown"} and found.turns[3].server_lost == "inferred"


def test_the_jitter_of_a_network_does_not_overrule_zeros(file):
    waits = [2.9, 1.1, 1.3, 1.0, 1.1, 1.2]
    found = recorded(file, turns_of(), missed=range(6), reply=lambda i, r: r | {"wait_s": waits[i], "total_s": 3.5})
    assert len(losses(found)) == 5


@pytest.mark.parametrize("timer", ["wait_s", "prefill_s"])
def test_a_line_with_only_one_time_shows_a_miss(file, timer):
    def one_time(index, reply):
        return {timer: reply["wait_s"], "prompt_tokens": reply["prompt_tokens"]}

    assert losses(recorded(file, turns_of(), missed=[3], reply=one_time)) == {3: "unknown"}


@pytest.mark.parametrize("load_s", [20, 90])
@pytest.mark.parametrize("count", [None, 0])
def test_a_first_request_that_loads_the_model_makes_no_miss_look_like_a_hit(file, load_s, count):
    def slow_start(index, reply):
        wait_s = reply["wait_s"] / 4 + (0 if index else load_s)
        return reply | {"cached_tokens": count, "wait_s": wait_s, "total_s": wait_s + 1}

    assert ALL_CLEAR not in said(recorded(file, turns_of(), missed=range(6), reply=slow_start))


@pytest.mark.parametrize(("block", "cause"), [(16, None), (256, None), (528, None), (1_664, "stepped")])
def test_small_blocks_are_rounding_and_large_ones_are_steps(file, block, cause):
    found = recorded(file, turns_of(8), reply=lambda i, r: r | {"cached_tokens": r["cached_tokens"] // block * block})
    assert set(losses(found).values()) == {cause} - {None} and (ALL_CLEAR in said(found)) == (cause is None)


def test_padding_that_takes_few_tokens_is_no_truncation(file):
    sent = turns_of()
    for request in sent[3:]:
        request["messages"][7]["content"] += f"| a{' ' * 200}|\n" * 300

    def squeezed(index, reply):
        return {"prompt_tokens": reply["prompt_tokens"] - 14_500 * (index >= 3)}

    assert losses(recorded(file, sent, "ollama", reply=squeezed)) == {}


def test_a_warm_first_request_or_a_held_back_tool_call_is_no_miss(file):
    def warm_start(index, reply):
        seconds = reply["wait_s"] if index else 0.15
        return reply | {"cached_tokens": None, "wait_s": seconds, "total_s": seconds + 4, "output_tokens": 100}

    def long_tool_call(index, reply):
        written = {"wait_s": reply["wait_s"] + 16, "total_s": reply["wait_s"] + 16.001, "output_tokens": 400}
        return without_count(index, reply) | (written if index == 3 else {})

    assert losses(recorded(file, turns_of(), reply=warm_start)) == {}
    found = recorded(file, turns_of(), reply=long_tool_call)
    assert losses(found) == {} and found.turns[3].waited_s < 1


@pytest.mark.parametrize("server", [None, OLLAMA | {"context": 4096}])
@pytest.mark.parametrize("cut", ["oldest messages", "to the context", "to half"])
def test_truncation_is_the_headline_and_fails_the_check(file, server, cut):
    sent = turns_of(7)

    def cutting(index, reply):
        messages = list(sent[index]["messages"])
        while tokens_in(sent[index] | {"messages": messages}) > 4096:
            del messages[1]
        left = {"to the context": 4096, "to half": 2050}.get(cut, tokens_in(sent[index] | {"messages": messages}))
        return without_count(index, reply) | ({"prompt_tokens": left} if reply["prompt_tokens"] > 4096 else {})

    found = recorded(file, sent, "ollama", server, reply=cutting)
    too_long = [index for index, request in enumerate(sent) if tokens_in(request) > 4096]
    assert 3 < len(too_long) < len(sent) and losses(found) == dict.fromkeys(too_long, "truncated")
    head = tokens_in(sent[0] | {"messages": sent[0]["messages"][:1]}) if cut == "oldest messages" else 0
    assert found.turns[too_long[0]].cached_inferred == pytest.approx(head, rel=0.1)
    done = labutils("audit", file, "--fail-on-break", cwd=file.parent, expect=1)
    assert done.stdout.startswith("THE SERVER TRUNCATED") and "OLLAMA_CONTEXT_LENGTH" in done.stdout


def test_a_count_that_happens_to_be_half_a_context_is_no_truncation(file):
    sent = [{"model": "m", "messages": [user(talks.text(1_900, seed))]} for seed in range(3)]
    assert losses(recorded(file, sent, "ollama", reply=lambda index, r: r | {"prompt_tokens": 2_049 + index})) == {}


def test_what_a_request_adds_is_not_extra_after_a_break_that_shortens_it(file):
    sent = turns_of()
    sent[-1]["messages"][3]["content"] = sent[-1]["messages"][7]["content"] = "[cleared]"
    same = tokens_in(sent[-1] | {"messages": sent[-1]["messages"][:3]})
    found = recorded(file, sent, reply=lambda index, reply: reply | ({"cached_tokens": same} if index == 5 else {}))
    old_text = tokens_in(sent[-1] | {"messages": sent[-1]["messages"][:-2]}) - same
    assert found.turns[5].change_tokens == pytest.approx(old_text, abs=50)


def test_the_tokens_of_pictures_are_not_taken_for_text_that_the_server_lost(file):
    sent = [{"model": "gpt-5", "messages": [{"role": "system", "content": talks.SYSTEM * 8}]} for _ in range(7)]
    for index, request in enumerate(sent):
        for turn in range(index + 1):
            picture = {"type": "image_url", "image_url": {"url": f"data:{turn}"}}
            parts = [{"type": "text", "text": talks.text(90, turn)}, *([picture] if turn > index - 3 else [])]
            request["messages"] += [*([assistant(f"Seen {turn}.")] if turn else []), user(parts)]

    def with_pictures(index, reply):
        text = tokens_in(sent[index] | {"messages": sent[index]["messages"][: 2 * index - 4]})
        cached = text if index > 2 else reply["cached_tokens"] + 1_100 * index
        return reply | {"prompt_tokens": reply["prompt_tokens"] + 1_100 * min(3, index + 1), "cached_tokens": cached}

    found = recorded(file, sent, reply=with_pictures)
    assert [turn.cause for turn in found.turns[3:]] == ["picture_removed"] * 4 and losses(found) == {}
    assert found.turns[-1].change_tokens == pytest.approx(2 * 1_100 + 3 * 150, rel=0.15)  # the newest is not extra


def test_a_count_that_leaves_out_thinking_or_cached_tokens_is_no_truncation(file):
    sent = turns_of()
    for request in sent:
        for message in request["messages"]:
            message |= {"reasoning_content": talks.text(400, "thought")} if message.get("tool_calls") else {}

    def earlier_thinking_dropped(index, reply):
        dropped = sum("reasoning_content" in message for message in sent[index]["messages"][:-2])
        return {"prompt_tokens": reply["prompt_tokens"] - 500 * dropped, "wait_s": 0, "total_s": 0}

    def only_the_new(index, reply):  # as Ollama 0.30.0 counts
        return without_count(index, reply) | {"prompt_tokens": reply["prompt_tokens"] - reply["cached_tokens"]}

    assert losses(recorded(file, sent, "ollama", reply=earlier_thinking_dropped)) == {}
    assert losses(recorded(file, turns_of(), "ollama", reply=only_the_new)) == {}


@pytest.mark.parametrize("reply", [None, without_count])
def test_evictions_name_their_requests_and_pauses_their_length(file, reply):
    sent = turns_of()
    sent[2:2] = [TITLE, TITLE | {"messages": [user("Suggest a next question.")]}]
    found = recorded(file, sent, server=OLLAMA | {"version": "0.40.1"}, missed=[4, 6], pause_before=6, reply=reply)
    assert losses(found) == {4: "evicted", 6: "expired"} and found.turns[4].evicted_by == (2, 3)
    assert "OLLAMA_KEEP_ALIVE" in said(found)


@pytest.mark.parametrize("unit", [10**3, 10**6, 10**9])
def test_times_in_smaller_units_are_no_long_pauses(file, unit):
    recorded(file, turns_of(), missed=[3])
    lines = [json.loads(line) for line in file.read_text().splitlines()]
    file.write_text("".join(json.dumps(line | {"ts": unit * (1_790_000_000 + line["ts"])}) + "\n" for line in lines))
    assert losses(audit([file])) == {3: "unknown"}


def slow_causes(found):
    return {turn.index: turn.slow_cause for turn in found.turns if turn.slow_cause}


@pytest.mark.parametrize("reply", [None, without_count])
def test_a_turn_that_is_slow_for_its_new_text_says_so_beside_the_all_clear(file, reply):
    sent = turns_of(4)
    for request in sent[5:]:
        request["messages"][11]["content"] = talks.text(2_500, "a long file")
    found = recorded(file, sent, reply=reply)
    assert slow_causes(found) == {0: "first_prompt", 5: "new_text"} and ALL_CLEAR in said(found)
    assert re.search(r"Request 5 waited .* because it added (about )?3,\d{3} new tokens", said(found))


def test_a_wait_behind_another_request_and_a_stall_are_told_apart(file):
    sent = turns_of(4)
    sent.insert(3, TITLE)
    delays = {3: {"total_s": 50}, 4: {"wait_s": 30.5, "total_s": 31.5}, 7: {"wait_s": 9, "total_s": 10}}
    found = recorded(file, sent, reply=lambda index, reply: reply | delays.get(index, {}))
    assert slow_causes(found) == {0: "first_prompt", 4: "queued", 7: "unknown"} and found.turns[4].queued_behind == 3


def test_a_request_that_failed_after_its_miss_or_was_given_up_on_gets_no_all_clear(file):
    sent = turns_of()
    sent.insert(3, sent[3])

    def audited(**changes):
        recorded(file, sent, missed=[3])
        lines = [json.loads(line) for line in file.read_text().splitlines()]
        lines[3] |= changes
        file.write_text("".join(f"{json.dumps(line)}\n" for line in lines))
        return audit([file])

    assert losses(audited(status=200, complete=False)) == {3: "unknown"}
    found = audited(complete=False, reply={"wait_s": 19, "total_s": 19})
    assert slow_causes(found)[3] == "cancelled" and ALL_CLEAR not in said(found)
    assert ALL_CLEAR in said(audited(complete=False, reply={"wait_s": 0.2, "total_s": 0.2}))
    assert ALL_CLEAR in said(audited(status=429, reply=None))


def test_advice_suits_the_server(file):
    found = recorded(file, turns_of(model="claude-x"), "anthropic", missed=[3], pause_before=3)
    assert losses(found) == {3: "expired"} and "OLLAMA" not in said(found) and "1h" in said(found)
    found = recorded(file, turns_of(), server={"kind": "llama-server"}, missed=[3], pause_before=3)
    assert losses(found) == {3: "unknown"}  # it has no expiry


def test_an_option_is_blamed_unless_the_server_shows_that_it_did_not_matter(file):
    sent = turns_of()
    sent[3:] = [request | {"options": {"num_batch": 256}} for request in sent[3:]]
    for found in (audit([talks.write(file, sent, "ollama")]), recorded(file, sent, "ollama", missed=[3])):
        assert [turn.cause for turn in found.turns] == [None, None, None, "request_option", None, None]
        assert losses(found) == {3: "reloaded"} and "same num_batch" in said(found)
    assert ALL_CLEAR in said(recorded(file, sent, "ollama"))

    sent = turns_of()
    sent.insert(2, TITLE | {"options": {"num_ctx": 2048}})
    found = recorded(file, sent, "ollama", missed=[3])
    assert losses(found) == {3: "reloaded"} and found.turns[3].evicted_by == (2,) and "same num_ctx" in said(found)

    sent = turns_of(model="gpt-5")
    sent[-1]["response_format"] = {"type": "json_schema", "json_schema": {"name": "a"}}
    assert recorded(file, sent, missed=[5]).turns[-1].where == "response_format"
    assert audit([talks.write(file, sent, server={"kind": "llama-server"})]).turns[-1].outcome == "append"


def test_a_change_that_the_server_ignored_is_no_break(file):
    sent = turns_of()
    sent[3:] = [request | {"reasoning_effort": "low"} for request in sent[3:]]
    assert recorded(file, sent, missed=[3]).turns[3].cause == "effort"
    assert ALL_CLEAR in said(recorded(file, sent)) and ALL_CLEAR in said(recorded(file, sent, reply=without_count))


def test_anthropic_puts_tools_first_and_leaves_deferred_ones_out(file):
    bodies = [talks.as_anthropic(request)[1] for request in turns_of(model="claude-x")]
    for index, body in enumerate(bodies):
        body["tools"] += [{"name": "later", "input_schema": {}, "defer_loading": True}] * (index >= 2)
        body["tools"][:0] = [{"name": "first", "input_schema": {}}] * (index >= 4)
    file.write_text("".join(json.dumps({"path": "/v1/messages", "request": body}) + "\n" for body in bodies))
    breaks = [turn for turn in audit([file]).turns if turn.cause]
    assert [(turn.index, turn.cause) for turn in breaks] == [(4, "tool_list")] and breaks[0].cached_expected < 10


@pytest.mark.parametrize(
    ("layout", "detail"),
    [({}, None), ({"late_system": "first"}, "late_system"), ({"thinking": "last turn"}, "thinking")],
)
def test_what_the_recorder_learnt_of_the_template_finds_its_breaks(file, layout, detail):
    sent = turns_of(2)
    for request in sent[1:]:
        request["messages"][2]["reasoning_content"] = talks.text(50, "thought")
    for request in sent[2:]:
        request["messages"].insert(5, {"role": "system", "content": "Only read from now on."})
    turns = audit([talks.write(file, sent, server=OLLAMA | {"layout": layout})]).turns
    assert [turn.detail for turn in turns] == [None, None, detail, None]
    assert [turn.cause for turn in turns] == [None, None, detail and "template", None]


def test_a_break_is_charged_with_all_that_it_costs_back_to_the_last_marker(file):
    sent = turns_of(model="claude-x")
    for index, request in enumerate(sent):
        request["messages"][0]["content"] += f"Today is {1 + index // 3} May 2026."
    found = recorded(file, sent, "anthropic")
    [cost] = costs_by_cause(found.turns)
    assert (cost.cause, cost.extra_tokens) == ("date", found.turns[2].prompt_tokens) and "marker" in cost.fix


@pytest.mark.parametrize(
    "days",
    [
        ("Heute ist Freitag, der 20. November 2026.", "Heute ist Samstag, der 21. November 2026."),
        ("Nous sommes le samedi 31 janvier 2026.", "Nous sommes le dimanche 1er février 2026."),
        ("Hoy es lunes, 2 de marzo de 2026.", "Hoy es martes, 3 de marzo de 2026."),
        ("今天是2026年11月20日 星期五。", "今天是2026年11月21日 星期六。"),
        ("今日は2026年11月20日(金)です。", "今日は2026年11月21日(土)です。"),
    ],
)
def test_a_date_in_another_language_is_a_date(file, days):
    sent = [list(conversation(1, system=f"{day}\n{talks.SYSTEM}"))[at] for at, day in enumerate(days)]
    assert audit([talks.write(file, sent)]).turns[1].cause == "date"


def test_titles_that_quote_the_chat_are_no_sliding_window(file):
    lines, sent = [talks.text(50, line) for line in range(8)], []
    for at, request in enumerate(turns_of()):
        sent += [request, TITLE | {"messages": [user("\n".join(["Give it a title.", *lines[at : at + 2]]))]}]
    assert ALL_CLEAR in said(recorded(file, sent))


def test_sub_agents_that_share_most_of_their_prompt_evict_each_other(file):
    agents = [list(conversation(1, seed, talks.SYSTEM * 12)) for seed in range(2)]
    for seed, requests_of_one in enumerate(agents):
        for request in requests_of_one:
            request["messages"][1] = user(talks.text(140, seed))
    sent = [request for pair in zip(*agents, strict=True) for request in pair]
    head = tokens_in(sent[0] | {"messages": sent[0]["messages"][:1]})
    found = recorded(file, sent, reply=lambda index, reply: reply | {"cached_tokens": head if index else 0})
    assert losses(found) == {2: "evicted", 3: "evicted"} and found.turns[3].evicted_by == (2,)


def test_dense_text_that_was_cut_is_given_no_made_up_size(file):
    sent = [{"model": "m", "messages": [user(talks.text(1_500, 0))]}]
    server = OLLAMA | {"context": 4096}
    text = said(recorded(file, sent, "ollama", server, reply=lambda index, reply: reply | {"prompt_tokens": 4096}))
    assert "TRUNCATED 1 prompt to 4,096" in text and "4,097" not in text


def test_a_reader_that_leaves_early_changes_neither_the_status_nor_the_messages(file):
    recorded(file, turns_of())
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "labutils", "audit", file, "--fail-on-break"]
    done = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (0, b"")


def test_against_gives_the_saving_only_for_the_same_work(tmp_path):
    files = [tmp_path / name for name in ("before.jsonl", "after.jsonl")]
    sent = turns_of()
    before, after = recorded(files[0], [*sent[:3], TITLE, *sent[3:]], missed=[4]), recorded(files[1], sent)
    saved_s = tokens_in(sent[2]) / 500 + before.turns[3].seconds
    assert gain_between(before, after).saved_s == pytest.approx(saved_s)
    assert "added" in gain_lines(gain_between(after, before))[0]
    done = labutils("audit", files[0], "--against", files[1], "--json", "--report", "a.pdf", cwd=tmp_path)
    assert json.loads(done.stdout)["against"]["saved_s"] == pytest.approx(saved_s)
    assert "The fix saved" in pages_of(tmp_path / "a.pdf")[0]

    shorter = gain_between(before, recorded(files[1], sent[:3]))
    assert shorter.saved_s is None and "not hold the same work" in gain_lines(shorter)[0]
    assert "Not measured" in gain_lines(gain_between(before, audit([talks.write(files[1], sent)])))[0]


CASES = {
    "outgrows_context": dict.fromkeys(range(7, 11), "truncated"),
    "null_on_miss": dict.fromkeys([2, 4, 6, 8], "unknown"),
    "new_sessions": dict.fromkeys([1, 2], "volatile_value"),
    "title_evicts": dict.fromkeys([3, 5], "evicted"),
    "ttl_expired": {2: "expired"},
    "stepped_restore": dict.fromkeys([1, 2, 3], "stepped"),
    "num_ctx_grows": dict.fromkeys([1, 2, 3], "request_option.num_ctx"),
    "cache_key_random": dict.fromkeys([1, 2, 3], "request_option.prompt_cache_key"),
    "no_markers": dict.fromkeys([1, 2, 3], "provider_rule.no_markers"),
    "lookback_20": {2: "provider_rule.look_back"},
    "billing_block_ignored": {},
    "sliding_window": dict.fromkeys([3, 4, 5], "sliding_window"),
    "image_pruned": {2: "picture_removed"},
    "thinking_stripped": {3: "thinking_removed"},
    "argument_order": {2: "key_order"},
    "rag_moves": dict.fromkeys([1, 2, 3], "moved_text"),
    "generate_with_clock": dict.fromkeys([1, 2, 3, 4], "volatile_value"),
    "same_greeting": {},
    "few_shot": {},
}


def test_cases_in_the_shape_of_public_bug_reports_get_their_answers(tmp_path):
    folder = unpacked_data("audit-cases.tar.xz", tmp_path)
    for name, answer in CASES.items():
        found = audit([folder / f"{name}.jsonl"])
        charges = [charge for turn in found.turns for charge in charges_of(turn)]
        assert {c.turn.index: ".".join(filter(None, [c.cause, c.detail])) for c in charges} == answer, name
        assert (ALL_CLEAR in said(found)) == (name == "billing_block_ignored")


def random_work(seed):
    """Return (request, kind): a conversation with random edits, and unrelated requests in between."""
    chance = random.Random(seed)
    lines = [talks.text(60, (seed, line)) for line in range(chance.randint(20, 50))]
    lines.insert(chance.randrange(len(lines)), "Clock: 09:00:00")
    messages = [{"role": "system", "content": "\n".join(lines)}, user(talks.text(30, seed))]
    work, is_calm = [(messages, "start")], chance.random() < 0.15
    for turn in range(9):
        messages, kind = copy.deepcopy(messages), "append"
        results = [message for message in messages if message["role"] == "tool" and len(message["content"]) > 20]
        if not is_calm and chance.random() < 0.3:
            side = [{"role": "system", "content": talks.text(chance.randint(20, 1200), (seed, turn))}, user("Title?")]
            work.append((side, "side"))
        if not is_calm and (draw := chance.random()) < 0.15:
            messages[0]["content"] = re.sub(r"Clock: [\d:]+", f"Clock: 09:1{turn}:00", messages[0]["content"])
            kind = "volatile_value"
        elif not is_calm and draw < 0.45 and results:
            chance.choice(results)["content"], kind = "[cleared]", "tool_result_rewritten"
        call = {"id": f"c{turn}", "type": "function", "function": {"name": "read", "arguments": "{}"}}
        result = {
            "role": "tool",
            "tool_call_id": f"c{turn}",
            "content": talks.text(chance.randint(50, 700), (seed, -turn)),
        }
        messages += [assistant("") | {"tool_calls": [call]}, result]
        work.append((messages, kind))
    settings = {"model": "m", "max_tokens": 2, "tool_choice": "none"}
    return [
        (settings | {"messages": sent} | ({} if kind == "side" else {"tools": [tool("read")]}), kind)
        for sent, kind in work
    ]


def true_costs(work, url, undisturbed_url, through, loses_to_any):
    """Send the work. Return for each request the tokens read again, by the causes that each share may be given."""

    def tokens_of(request):
        text = requests.post(f"{url}/apply-template", json=request).json()["prompt"]
        return requests.post(f"{url}/tokenize", json={"content": text}).json()["tokens"]

    costs, previous = [], None
    for request, kind in work:
        cached = requests.post(f"{through}/v1/chat/completions", json=request).json()["timings"]["cache_n"]
        costs.append({})
        if kind == "side":
            continue
        alone = requests.post(f"{undisturbed_url}/v1/chat/completions", json=request).json()["timings"]["cache_n"]
        tokens = tokens_of(request)
        if previous:
            shared = shared_length(previous, tokens)
            follows_another = work[len(costs) - 2][1] == "side"
            by_the_server = {"evicted"} if follows_another and cached < alone - 16 else {"stepped"}
            if follows_another and loses_to_any and cached < 16:
                by_the_server.add("evicted")  # either would have cost it all
            earlier = request | {"messages": request["messages"][:-2]}  # what the turn adds is not read again
            again = min(len(previous), len(tokens_of(earlier))) - shared
            costs[-1] = {(kind,): again, tuple(by_the_server): shared - cached}
        previous = tokens
    return costs


@pytest.mark.server
@pytest.mark.parametrize("seeds", [range(1), pytest.param(range(10, 20), marks=pytest.mark.long)])
def test_on_llama_server_no_miss_gets_the_all_clear_and_reread_tokens_get_their_cause(tmp_path, seeds):
    right, total, verdicts = Counter(), Counter(), set()
    for form in ("plain", "sliding", "hybrid"):
        for flags in (["-np", "1", "--cache-ram", "0"], ["-np", "1"]):
            model, flags = servers.builtin_gguf(form), ["-c", "32768", *flags]
            with servers.llama_server(model, *flags) as url, servers.llama_server(model, *flags) as undisturbed:
                for seed in seeds:
                    file, work = tmp_path / "r.jsonl", random_work(f"{form} {flags} {seed}")
                    file.unlink(missing_ok=True)
                    with recording(url, file) as through:
                        truth = true_costs(work, url, undisturbed, through, "--cache-ram" in flags)
                    found = audit([file])
                    missed = any(sum(costs.values()) > 160 for costs in truth)
                    assert not (missed and ALL_CLEAR in said(found))
                    verdicts.add(ALL_CLEAR in said(found))
                    for turn, costs in zip(found.turns, truth, strict=True):
                        for causes, tokens in costs.items():
                            charged = sum(each.tokens for each in charges_of(turn) if each.cause in causes)
                            total[form] += max(0, tokens)
                            right[form] += max(0, min(tokens, charged))
    print({form: f"{right[form]:,} of {total[form]:,}" for form in total})
    assert min(total.values()) > 1_000 and right.total() > 0.95 * total.total(), (right, total)
    assert verdicts == {True, False} or len(seeds) < 10
