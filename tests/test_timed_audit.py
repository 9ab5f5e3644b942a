"""Hits and misses from times alone, on simulated servers of many speeds, and on a real Ollama."""

import json
import math
import random
from collections import Counter

import pytest
import requests

from labutils.servers.server import ServerOptions, open_connection
from labutils.traffic.audit.auditor import audit
from labutils.traffic.audit.findings.costs import costs_by_cause, totals_of
from labutils.traffic.record.proxy import recording
from support import talks

TEXT = talks.text(40_000, "timed")
SEEDS = range(25)


def text_of(tokens, chance):
    return f"{chance.random()} {TEXT[: 4 * tokens]}"


def write_conversation(file, seed, fault):
    """Return the seconds that the fault cost in its worst request, and what that request would have taken."""
    chance = random.Random(f"{seed} {fault}")
    token_s, depth = 1 / chance.choice([80, 200, 500, 1_500, 4_000]), chance.choice([8_000, 30_000, 100_000])
    overhead_s, noise = chance.choice([0.02, 0.05, 0.15]), chance.choice([0.03, 0.1, 0.2])
    writing_s, load_s, has_timers = token_s * chance.uniform(6, 25), chance.choice([0, 2, 8]), chance.random() < 0.5
    count, longest_addition = chance.randint(4, 25), chance.choice([300, 1_500, 5_000])
    held_back_share = chance.choice([0, 0, 0.5])

    def seconds(tokens, cached):
        return overhead_s + token_s * (tokens - cached) * (1 + (tokens + cached) / (2 * depth))

    system = {"role": "system", "content": text_of(chance.choice([1_500, 6_000, 15_000, 30_000]), chance)}
    messages, faulty = [system, talks.user("Begin.")], chance.randrange(1, count)
    lines, now, held, worst = [], 0, 0, (0, 0)
    for index in range(count):
        tokens, cached = sum(len(message["content"]) // 4 + 4 for message in messages), held
        if fault == "never cached" or (fault == "whole miss" and index == faulty):
            cached = 0
        elif fault == "partial miss" and index == faulty:
            cached = int(held * chance.uniform(0.15, 0.95))
        worst = max(worst, (seconds(tokens, cached) - seconds(tokens, held), seconds(tokens, held)))
        prefill_s = seconds(tokens, cached) * math.exp(chance.gauss(0, noise))
        prefill_s += chance.uniform(0.5, 3) if fault == "stall" and index == faulty else 0
        output, loading_s = chance.randint(20, 300), 0.08 + (0 if index else load_s)
        wait_s = loading_s + prefill_s + writing_s
        reply = {"prompt_tokens": tokens, "output_tokens": output, "wait_s": wait_s}
        reply["total_s"] = wait_s + output * writing_s
        if chance.random() < held_back_share:  # as a tool call is, until it is whole
            reply["wait_s"] = reply["total_s"]
        reply |= {"prefill_s": prefill_s, "load_s": loading_s} if has_timers else {}
        lines.append(json.dumps({"ts": now, "reply": reply, "request": {"model": "m", "messages": messages}}))
        now, held = now + reply["total_s"] + chance.uniform(1, 30), tokens
        addition = 20 + int(longest_addition * chance.random() ** 2)
        messages = [*messages, talks.assistant(text_of(output, chance)), talks.user(text_of(addition, chance))]
    file.write_text("\n".join(lines))
    return worst


def verdicts(file, fault, seeds=SEEDS):
    """Count the verdicts, but not for a loss of under a second or under twice the wait of a hit."""
    found = Counter()
    for seed in seeds:
        lost_s, as_a_hit_s = write_conversation(file, seed, fault)
        if fault in ("none", "stall") or lost_s > max(1, 2 * as_a_hit_s):
            turns = audit([file]).turns
            found[totals_of(turns, costs_by_cause(turns)).verdict] += 1
    return found


@pytest.mark.parametrize("fault", ["whole miss", "partial miss", "never cached"])
def test_no_clear_loss_gets_the_all_clear_and_most_are_found(tmp_path, fault):
    found = verdicts(tmp_path / "r.jsonl", fault)
    assert not found["all_clear"] and found["lost"] > 0.7 * found.total() > 10


def test_a_working_cache_raises_no_alarm_and_a_stall_seldom_does(tmp_path):
    found = verdicts(tmp_path / "r.jsonl", "none")
    assert not found["lost"] and found["all_clear"] > 0.6 * len(SEEDS)
    assert verdicts(tmp_path / "r.jsonl", "stall")["lost"] < 0.2 * len(SEEDS)


@pytest.mark.long
@pytest.mark.parametrize("api", talks.APIS)
def test_on_ollama_each_api_shows_an_eviction_by_time_alone(ollama, tmp_path, api):
    sent = list(talks.conversation(3, api, system=talks.text(12_000, api)))
    sent.insert(3, talks.TITLE)
    limits = {"max_tokens": 8, "max_output_tokens": 8, "options": {"num_predict": 8}}
    with open_connection(ServerOptions(ollama, "builtin")) as connection:
        model = connection.client.create("large", {"from": connection.name, "parameters": {"num_ctx": 32_768}})
        with recording(ollama, tmp_path / "r.jsonl") as url:
            for request in sent:
                path, body = talks.APIS[api](request | {"model": model})
                body |= limits | {"stream": True, "stream_options": {"include_usage": True}}
                requests.post(url + path, json=body).raise_for_status()
        connection.client.unload(model)
    turns = audit([tmp_path / "r.jsonl"]).turns
    findings = {turn.index: (turn.server_cause, turn.evicted_by) for turn in turns if turn.is_finding}
    assert findings == {4: ("evicted", (3,))}
