"""Try it live: its colours, its buttons, and the private Ollama that it shares with notebooks run by hand."""

import html
import re
import signal
import subprocess
import threading
import time
from contextlib import ExitStack

import msgspec
import psutil
import pytest
import requests
from hypothesis import given
from hypothesis import strategies as st

from labutils.analysis.cost_model import CostModel
from labutils.common.processes import free_port
from labutils.explorer.live import LivePanel, sender
from labutils.measure.live.reuse import Circumstances, explain
from labutils.prompts import Sizer
from labutils.runs.records import Calibration, Sample
from labutils.runs.server_facts import Reply
from support import fakes, servers
from support.commands import all_gone, start, wait_for
from support.neighbours import bursts, shared_model

TEXT = "word " * 2_000
CALIBRATION = Calibration(
    sizer=Sizer(smallest=40, per_message=5, per_word=1, per_character=1),
    counts_new_only=False,
    reports_cached=False,
    has_timer=True,
    cost=CostModel(0.01, 0.001, 0, 0, 8_000),
)


def answer_to(text, earlier, seconds=1.0, count=None, **seen):
    reply = Reply(wait_s=seconds, total_s=seconds, prefill_s=seconds)
    sample = Sample(case="live", reply=reply, prompt_tokens=2_040, cached_expected=0, cached_reported=count)
    return explain(text, sample, CALIBRATION, Circumstances(earlier, **seen))


def edited(at):
    return f"{TEXT[:at]}X{TEXT[at + 1 :]}"


@given(st.floats(0.001, 100), st.integers(0, len(TEXT)), st.booleans())
def test_with_no_count_no_time_moves_the_colours(seconds, at, busy):
    assert answer_to(edited(at), [TEXT], seconds, busy=busy).reused == at


@given(st.integers(0, 2_039), st.integers(0, len(TEXT) - 1))
def test_a_count_sets_the_colours_but_never_past_what_was_sent_before(count, at):
    reused = answer_to(edited(at), [TEXT], count=count).reused
    counted = min(at, max(0, 5 * (count - 32)))
    assert reused <= at and abs(reused - counted) <= 45 + 0.1 * min(at, len(TEXT) - at)


def test_a_count_shows_an_older_prompt_that_the_server_kept():
    answer = answer_to(TEXT, [TEXT, edited(0)], count=2_039)
    assert answer.reused == len(TEXT) and "earlier prompt" in answer.lines[1]


@pytest.mark.parametrize(
    ("text", "seconds", "busy", "confirms"),
    [
        (TEXT, 0.02, False, True),
        (TEXT, 0.02, True, True),
        (TEXT, 1.5, False, False),
        (edited(0), 2, False, True),
        (edited(0), 2, True, False),
        (edited(0), 0.5, False, False),
    ],
    ids=range(6),
)
def test_the_time_confirms_the_edit_or_says_that_it_cannot(text, seconds, busy, confirms):
    answer = answer_to(text, [TEXT], seconds, busy=busy)
    assert ("time agrees" if confirms else "cannot confirm") in answer.lines[1] and bool(answer.warnings) == busy


def test_after_a_noisy_calibration_a_slow_reply_confirms_no_hit():
    noisy = msgspec.structs.replace(CALIBRATION, cost=CostModel(0.01, 0.001, 0, 0, 8_000, error=0.99))
    sample = Sample(case="live", reply=Reply(wait_s=9, total_s=9), prompt_tokens=2_040, cached_expected=0)
    assert "cannot confirm" in explain(edited(9_970), sample, noisy, Circumstances([TEXT])).lines[1]


def test_on_a_model_that_resumes_in_steps_an_unconfirmed_edit_is_not_called_reuse():
    assert not answer_to(edited(9_000), [TEXT], seconds=2, stepped=True).is_sure
    assert answer_to(edited(9_000), [TEXT], seconds=0.2, stepped=True).is_sure
    assert not answer_to(TEXT, [TEXT], seconds=2, other_client=True).is_sure


@pytest.fixture
def live(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield LivePanel()
    sender().close()


def send(live, text=None):
    """Returns the share of the text that is painted as reused, or None if there was an error."""
    live.prompt.value = text or live.prompt.value
    live.send.click()
    wait_for(lambda: not live.send.disabled)
    painted = re.search(r'lab-text"><span class="(\w+)">([^<]*)', live.answer.value)
    return painted and len(html.unescape(painted[2])) * (painted[1] == "reused") / len(live.prompt.value)


@pytest.mark.server
@pytest.mark.parametrize("times", [4, pytest.param(100, marks=pytest.mark.long)])
@pytest.mark.parametrize("kind", ["ollama", "llama-server"])
def test_on_a_busy_processor_resends_and_head_edits_are_never_painted_wrongly(live, ollama, kind, times):
    with ExitStack() as stack:
        live.host.value, live.model.value = ollama, "builtin"
        if kind == "llama-server":
            live.host.value, live.model.value = stack.enter_context(servers.llama_server(servers.builtin_gguf())), ""
        text = f"{live.prompt.value} <script>"
        assert send(live, text) == 0 and "<script>" not in live.answer.value
        stack.enter_context(bursts(1, 1))
        stack.enter_context(bursts(0.3, 0.7))
        resends, edits, warned = [], [], 0
        for number in range(times):
            edits.append(send(live, f"{chr(0x100 + number)}{text}"))
            resends.append(send(live))
            warned += "other programs are busy" in live.answer.value
        assert (resends, edits) == ([1] * times, [0] * times) and warned == times
        assert ("(reported)" if kind == "llama-server" else "(expected)") in live.answer.value


def test_what_an_unload_or_another_client_took_is_not_painted_as_reused(live, ollama):
    with shared_model(ollama) as model:
        live.host.value, live.model.value = ollama, model
        text = live.prompt.value * 3
        assert [send(live, text), send(live)] == [0, 1]
        requests.post(f"{ollama}/api/chat", json={"model": model, "messages": [], "keep_alive": 0})
        wait_for(lambda: not requests.get(f"{ollama}/api/ps").json()["models"])
        assert send(live) == 0 and "unloaded" in live.answer.value
        chat = {"model": model, "messages": [{"role": "user", "content": "hello"}], "options": {"num_predict": 1}}
        requests.post(f"{ollama}/api/chat", json=chat)
        assert send(live) == 0 and "Another program" in live.answer.value

        live.model.value = "no-such-model"
        assert send(live) is None and "does not have no-such-model" in live.answer.value
        assert "Model boxes" in live.answer.value and "--" not in live.answer.value


def test_a_server_with_no_count_and_no_cache_is_not_painted_as_reusing(live):
    def slow_and_silent(total, _):
        time.sleep(total / 50_000)
        return {"prompt_tokens": total}

    with fakes.serving(fakes.hosted("uncached", slow_and_silent)) as url:
        live.host.value = url
        assert [send(live), send(live)] == [0, 0] and "may cache nothing" in live.answer.value


def test_a_server_that_counts_no_reuse_is_believed_and_errors_name_the_panels_controls(live):
    with fakes.serving(fakes.hosted("forgetful", lambda total, _: fakes.deepseek_usage(total, 0))) as url:
        live.host.value = url
        assert [send(live), send(live)] == [0, 0] and "less than your edit allows" in live.answer.value
        errors = []
        for host, text in [(url, "word " * 9_000), (url, " "), (f"127.0.0.1:{free_port()}", "a"), ("two words", "a")]:
            live.host.value = host
            assert send(live, text) is None
            errors.append(live.answer.value)
    for error, advice in zip(errors, ["Shorten it", "Type a prompt", "Server box", "Server and Model"], strict=True):
        assert advice in error and not re.search("--|longest|command|OLLAMA_HOST", error)


def test_a_second_click_sends_nothing_and_a_slow_server_can_be_cancelled(live):
    answer, held, release = fakes.hosted("slow", fakes.deepseek_usage), [], threading.Event()

    def stalling(request):
        if b"Today is Monday" in request.raw and not release.is_set():
            held.append(request)
            release.wait(60)
            return None
        return answer(request)

    with fakes.serving(stalling) as url:
        live.host.value = url
        live.send.click()
        live.send.click()
        wait_for(lambda: held)  # the kernel is free meanwhile
        reloaded = LivePanel()
        reloaded.send.click()
        assert "still under way" in reloaded.answer.value
        live.cancel.click()
        wait_for(lambda: not live.send.disabled)
        assert len(held) == 1 and "Cancelled" in live.answer.value
        release.set()
        assert [send(live), send(live)] == [0, 1]


# Opens a server as a notebook run by hand does, but never looks at Ollama's usual port.
USER = """
import sys
from labutils.common.processes import free_port
from labutils.measure.notebook.by_hand import ByHand
from labutils.servers import private_server, server
private_server.users_ollama, server.DEFAULT_HOST = lambda: None, f"127.0.0.1:{free_port()}"
print(ByHand("20_mine", None, server.ServerOptions(), [])._server.client.http.address.url, flush=True)
sys.stdin.read()
"""


def serving_at(url):
    port = int(url.rpartition(":")[2])
    sockets = psutil.net_connections("tcp")
    return [psutil.Process(each.pid) for each in sockets if each.status == "LISTEN" and each.laddr.port == port]


@pytest.mark.server
def test_one_private_ollama_is_shared_and_ends_with_its_last_user(tmp_path):
    servers.program("ollama", "ollama")
    with ExitStack() as stack:

        def users(count, **env):
            options = {"python": ["-c", USER], "cwd": tmp_path, "env": env, "stdin": subprocess.PIPE}
            started = [stack.enter_context(start(**options)) for _ in range(count)]
            return started, {each.stdout.readline().strip() for each in started}

        (first, second, third), (url,) = users(3)
        (apart,), (other_url,) = users(1, OLLAMA_NUM_PARALLEL="2")
        shared, other = serving_at(url), serving_at(other_url)
        assert len(shared) == len(other) == 1 and shared != other

        first.kill()
        second.communicate()
        assert requests.get(f"{url}/api/version").ok
        apart.communicate()
        assert all_gone(other)
        third.send_signal(signal.SIGKILL)
        wait_for(lambda: all_gone(shared), 30)

        _, (url,) = users(1)
        crashed = serving_at(url)
        crashed[0].kill()
        wait_for(lambda: all_gone(crashed), 30)
        _, (url,) = users(1)
        assert requests.get(f"{url}/api/version").ok
