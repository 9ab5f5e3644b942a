"""New conversations that could have shared their head with an earlier one."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from labutils.traffic.audit.auditor import audit
from labutils.traffic.audit.findings.costs import costs_by_cause
from support import talks
from support.recorded import ALL_CLEAR, recorded, said, without_count
from support.talks import TITLE, conversation, tool, user

RULES = talks.text(4_000, "rules")


def sessions(systems):
    return [request for seed, system in enumerate(systems) for request in conversation(1, seed, system)]


def missed_heads(found):
    return {turn.index: turn.head_cause for turn in found.turns if turn.is_finding}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "r.jsonl"


@pytest.mark.parametrize(
    ("line", "cause"),
    [("build 4.2.{0}a{0}", "volatile_value"), ("Today is {0} May 2026", "date"), ("In /{1}", "system_prompt_edit")],
)
def test_a_new_conversation_that_misses_a_shared_head_is_explained(file, line, cause):
    systems = [f"{line.format(seed + 1, talks.text(1, seed))}\n{talks.SYSTEM * 12}" for seed in range(3)]
    sent = [request for seed, system in enumerate(systems) for request in [TITLE, *conversation(1, seed, system)]]
    found = recorded(file, sent)
    assert missed_heads(found) == {4: cause, 7: cause}
    assert found.turns[4].change_tokens > 0.9 * found.turns[4].prompt_tokens and ALL_CLEAR not in said(found)


@given(places=st.lists(st.integers(0, len(RULES) // 2), min_size=1, max_size=6), words=st.integers(1, 120))
def test_text_that_varies_in_any_few_places_costs_what_follows_the_first(tmp_path_factory, places, words):
    def system(seed):
        text = RULES
        for place in sorted(places, reverse=True):
            text = f"{text[:place]}{seed}{talks.text(words + seed, (seed, place))}{text[place:]}"
        return text

    turn = audit([talks.write(tmp_path_factory.getbasetemp() / "r.jsonl", sessions(map(system, (0, 1))))]).turns[2]
    assert turn.head_cause and turn.change_tokens == pytest.approx((len(RULES) - min(places)) / 4, rel=0.2)


def test_another_agent_with_some_of_the_same_text_misses_no_head(file):
    shared = talks.text(1_000, "notes")
    assert missed_heads(recorded(file, sessions(f"{talks.text(900, seed)}\n{shared}" for seed in range(3)))) == {}


def test_reordered_tools_cost_the_system_prompt_where_that_follows_them(file):
    sent = [request | {"model": "claude-x"} for request in sessions([RULES, RULES])]
    sent[2:] = [request | {"tools": request["tools"][::-1]} for request in sent[2:]]
    found = audit([talks.write(file, sent, "anthropic")])
    assert missed_heads(found) == {2: "tool_list"} and "another order" in said(found)
    assert found.turns[2].change_tokens == pytest.approx((len(RULES) + len(json.dumps(sent[0]["tools"]))) / 4, rel=0.05)


def test_each_question_before_the_same_document_misses_it(file):
    sent = [{"model": "m", "messages": [user(f"{talks.text(60 + 40 * seed, seed)} {RULES}")]} for seed in range(4)]
    assert missed_heads(recorded(file, sent)) == dict.fromkeys([1, 2, 3], "history_edit")


def test_a_shared_head_with_no_sign_of_a_hit_gets_no_all_clear(file):
    def reply(index, counts):
        return without_count(index, counts) | {"wait_s": 0, "total_s": 0} if index == 2 else counts

    found = recorded(file, sessions([RULES, RULES]), reply=reply)
    assert ALL_CLEAR not in said(found) and "Not checked: whether request 2 reused the head" in said(found)


def test_where_the_count_shows_that_tools_come_first_a_value_in_them_costs_the_system_prompt(file):
    def with_tools(*tools):
        sent = sessions([RULES, RULES])
        return sent[:2] + [request | {"tools": [*request["tools"], *tools]} for request in sent[2:]]

    sent = with_tools()
    for index, request in enumerate(sent):
        request["tools"] = [tool("shell", f"Runs in /tmp/job-{index // 2}9f3a77c1.")]
    found = recorded(file, sent)
    assert missed_heads(found) == {2: "volatile_value"}
    assert found.turns[2].change_tokens == pytest.approx(len(RULES) / 4, rel=0.05)
    hit = recorded(file, sent, reply=lambda i, r: r | {"cached_tokens": len(RULES) // 4} if i == 2 else r)
    assert ALL_CLEAR in said(hit)
    assert "Not checked: whether request 2 reused" in said(recorded(file, with_tools(tool("other"))))


@pytest.mark.parametrize(("wait_s", "missed"), [(15, [1, 2, 3]), (30, [2, 3]), (90, [])])
def test_a_head_is_missed_once_any_request_with_it_was_read_though_that_still_writes(file, wait_s, missed):
    sent = [next(conversation(1, seed, RULES)) for seed in range(4)]  # 20 s apart
    found = recorded(file, sent, reply=lambda index, reply: reply | {"wait_s": wait_s, "total_s": 100})
    assert [turn.index for turn in found.turns if turn.server_lost] == missed


def test_summaries_of_fresh_documents_are_no_extra_work(file):
    system = {"role": "system", "content": "Summarize this web page."}
    sent = [{"model": "m", "messages": [system, user(talks.text(900, seed))]} for seed in range(3)]
    assert costs_by_cause(recorded(file, sent).turns) == []
    system["content"] = "Summarize the conversation so far."
    assert [cost.cause for cost in costs_by_cause(recorded(file, sent).turns)] == ["summary requests"]
