"""`labutils check`, and the notebook that compares servers."""

import json
import time
from contextlib import ExitStack

import pytest
import requests

from labutils import load_run
from support import fakes, servers, talks
from support.commands import SMALL, claims_of, labutils, pages_of, write_notebook
from support.neighbours import shared_model

pytestmark = pytest.mark.server


def check(url, tmp_path, *more, **options):
    done = labutils("check", "--host", url, "--json", *more, cwd=tmp_path, expect=None, **options)
    result = json.loads(done.stdout)
    assert (done.returncode == 0) == (result["verdict"] == "working")
    return result


@pytest.mark.parametrize(("context", "fate"), [(4_096, "silently_truncated"), (32_768, "fits")])
def test_on_ollama(tmp_path, context, fate):
    with servers.ollama(tmp_path / "home", OLLAMA_CONTEXT_LENGTH=str(context)) as url, shared_model(url) as model:
        for _ in range(3):  # if the machine's speed drifts, the check rightly leaves these two open
            result = check(url, tmp_path, "--model", model)
            if None not in (result["head_edit_breaks"], result["survives_other_conversation"]):
                break
        agents_prompt = [{"role": "user", "content": talks.text(16_000, seed=0)}]
        body = {"model": model, "messages": agents_prompt, "stream": False, "options": {"num_predict": 1}}
        really_read = requests.post(f"{url}/api/chat", json=body).json()["prompt_eval_count"]
    assert (really_read < 16_000) == (fate == "silently_truncated")
    assert result["speedup"] > 5 and result["clock"] == "server"
    expected = {
        "verdict": "working",
        "reports_cached_tokens": False,
        "head_edit_breaks": True,
        "survives_other_conversation": False,
        "agent_prompt": fate,
        "default_context": context,
    }
    assert {name: result[name] for name in expected} == expected


def test_in_words_it_says_how_to_get_counts(ollama, tmp_path):
    assert "from version 0.33.3" in labutils("check", "--host", ollama, "--model", "builtin", cwd=tmp_path).stdout


@pytest.mark.parametrize(
    ("flags", "verdict", "survives", "agent_prompt"),
    [
        (["-c", "32768"], "working", True, "fits"),
        (["-c", "8192", "--cache-ram", "0", "-np", "1"], "working", False, "refused"),
        (["-c", "8192", "--no-cache-prompt"], "not_working", None, "refused"),
    ],
)
def test_on_llama_server(tmp_path, flags, verdict, survives, agent_prompt):
    with servers.llama_server(servers.builtin_gguf(), *flags) as url:
        result = check(url, tmp_path)
        assert "does not serve other" in check(url, tmp_path, "--model", "other")["reason"]
    assert (result["verdict"], result["survives_other_conversation"]) == (verdict, survives)
    assert result["reports_cached_tokens"] and result["agent_prompt"] == agent_prompt


@pytest.mark.long
def test_with_neither_signal_it_cannot_be_told(tmp_path):
    usual = fakes.hosted("someone", lambda total, cached: {"prompt_tokens": total})
    with fakes.serving(lambda request: time.sleep(0.05) or usual(request)) as url:
        assert check(url, tmp_path)["verdict"] == "cannot_tell"
        sizes = ["--tokens", "1000", "--repeats", "1", "--only", "speedup"]
        labutils("study", "--host", url, *sizes, "--run", "run", cwd=tmp_path)
    speedup = claims_of(tmp_path / "run")["speedup"]
    assert speedup["verdict"] == "inconclusive" and "cannot be told" in " ".join(speedup["notes"])


@pytest.mark.parametrize("command", ["check", pytest.param("study", marks=pytest.mark.long)])
def test_a_paid_endpoint_gets_no_prompt_without_consent_and_no_more_than_was_announced(tmp_path, command):
    sent = []

    def usage(total, cached):
        sent.append(total)
        return fakes.deepseek_usage(total, cached)

    sizes = ["--only", "1,5,6,7", "--tokens", "2000", "--depth", "4000", "--repeats", "1"] if command == "study" else []
    with fakes.serving(fakes.hosted("someone", usage)) as url:
        arguments = [command, "--host", url, "--api-key-env", "KEY", *sizes]
        refused = labutils(*arguments, cwd=tmp_path, env={"KEY": "sk-secret"}, expect=1)
        assert not sent and "--yes" in refused.stderr
        labutils(*arguments, "--yes", cwd=tmp_path, env={"KEY": "sk-secret"})
    announced = int((refused.stdout + refused.stderr).partition("At most ")[2].split()[0].replace(",", ""))
    assert 0 < sum(sent) <= announced


GREEDY = """
from labutils import open_run

run = open_run("20_greedy", "Greedy", run_dir, longest=2_000)


def sends_more_than_its_dry_run(trial):
    while "timings.prompt_n" in trial.ask("cold", trial.fresh_prompt(2_000), "say good").reply.fields:
        pass


run.measure(sends_more_than_its_dry_run, 1)
"""


def test_the_announced_limit_holds_even_for_a_notebook_that_defeats_the_estimate(tmp_path):
    sent = []

    def answer(request):
        if not request.chat:
            return fakes.hosted("someone", None)(request)
        sent.append(fakes.Cache().read(request.chat)[0])
        finish = {"choices": [{"delta": {"content": "OK"}, "finish_reason": "length"}]}
        return 200, fakes.events(finish | {"timings": {"prompt_n": sent[-1], "cache_n": 0}})

    write_notebook(tmp_path, "20_greedy", GREEDY)
    with fakes.serving(answer) as url:
        arguments = ["--host", url, "--api-key-env", "KEY", "--yes", "--only", "greedy"]
        done = labutils("study", *arguments, cwd=tmp_path, env={"KEY": "sk-secret"}, expect=1)
    announced = int(done.stdout.partition("At most ")[2].split()[0].replace(",", ""))
    assert "that you agreed to" in done.stderr and 0.8 * announced < sum(sent) <= announced


@pytest.mark.parametrize(("cached_from", "verdict"), [(4_096, "working"), (10**9, "cannot_tell")])
def test_a_hosted_api_that_caches_only_long_or_marked_prompts_is_not_called_broken(tmp_path, cached_from, verdict):
    def usage(total, cached):
        return {
            "prompt_tokens": total,
            "prompt_tokens_details": {"cached_tokens": cached if total >= cached_from else 0},
        }

    with fakes.serving(fakes.hosted("someone", usage)) as url:
        result = check(url, tmp_path, "--api-key-env", "KEY", "--yes", env={"KEY": "sk-secret"})
    assert result["verdict"] == verdict and ("cache_control" in result["reason"]) == (verdict == "cannot_tell")


@pytest.mark.long
def test_listed_servers_answer_their_own_claims(ollama, tmp_path):
    def counted(total, cached):
        return {"prompt_eval_count": total, "prompt_eval_cached_count": cached}

    listed = {
        ",key-env=KEY": fakes.hosted("deepseek", fakes.deepseek_usage),
        ",flag=on": fakes.hosted("sglang", fakes.sglang_usage),
        ",model=new": fakes.ollama_era("0.33.3", counted),
        ",model=big:cloud": fakes.ollama_era("0.33.3", counted, {"remote_host": "https://ollama.com"}),
    }
    with ExitStack() as stack:
        also = [stack.enter_context(fakes.serving(answer)) + options for options, answer in listed.items()]
        arguments = ["--only", "cache_visibility", "--repeats", "1", "--run", "run", "--yes", "--also", *also]
        labutils("study", "--host", ollama, *SMALL, *arguments, cwd=tmp_path, env={"KEY": "sk-secret"})
    verdicts = {name: claim["verdict"] for name, claim in claims_of(tmp_path / "run").items()}
    assert verdicts["deepseek-usage"] == verdicts["cloud-no-timing"] == "reproduced"
    assert verdicts["sglang-flag"] == "inconclusive"  # none without the flag was listed
    assert verdicts["vllm-flag"] == "not_measured"
    assert verdicts["ollama-no-count"] == "inconclusive"  # one old Ollama and one new
    assert load_run(tmp_path / "run").experiment("three_requests").endpoint.nunique() == 8
    assert load_run(tmp_path / "run").manifest.plan["05_cache_visibility"].seconds
    assert "SGLang" in " ".join(pages_of(tmp_path / "run/report.pdf"))


@pytest.mark.long
def test_on_a_current_ollama_the_two_claims_about_counts_are_outdated(ollama, tmp_path):
    """Real timings from Ollama 0.24, with the field that 0.33.3 added."""
    cache = fakes.Cache()

    def answer(request):
        status, body = fakes.forward(ollama, request)
        if request.chat:
            count = b"%d" % cache.read(request.chat)[1]
            body = body.replace(b'"prompt_eval_count"', b'"prompt_eval_cached_count":%s,"prompt_eval_count"' % count)
            details = b'"prompt_tokens_details":{"cached_tokens":%s},"prompt_tokens"' % count
            body = body.replace(b'"prompt_tokens"', details)
        return status, body

    with fakes.serving(answer) as url:
        only = ["--only", "speedup,cache_visibility", "--repeats", "1"]
        labutils("study", "--host", url, *SMALL, *only, "--run", "run", cwd=tmp_path)
    claims = claims_of(tmp_path / "run")
    assert claims["ollama-no-count"]["verdict"] == claims["duration-only-signal"]["verdict"] == "outdated"
    assert claims["count-unchanged"]["verdict"] == "reproduced"
