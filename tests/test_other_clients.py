"""Another program uses the same real server: we wait, try again, or stop and say so. We never give a wrong verdict."""

import json
import threading

import pytest

from labutils import load_run
from support import fakes, servers
from support.commands import SMALL, claims_of, labutils, start, wait_for
from support.neighbours import second_client, shared_model

pytestmark = pytest.mark.server

IMPATIENT = (
    "-c",
    "import sys; from labutils.commands import cli; from labutils.measure import cache_check; "
    "from labutils.servers import retries; retries.PATIENCE_S = cache_check.PATIENCE_S = 1; sys.exit(cli.main())",
)


def check(url, tmp_path, *more):
    done = labutils("check", "--host", url, "--json", *more, cwd=tmp_path, python=IMPATIENT, expect=None)
    return json.loads(done.stdout)


@pytest.mark.parametrize("options", [None, {"num_ctx": 8_192}], ids=["same context", "reloads the model"])
@pytest.mark.long
def test_check_names_a_second_client_of_ollama(ollama, tmp_path, options):
    with shared_model(ollama) as model, second_client(ollama, model, options=options):
        result = check(ollama, tmp_path, "--model", model)
    assert result["verdict"] == "cannot_tell" and "Another program is using the server" in result["reason"]


@pytest.mark.long
def test_check_and_study_name_a_second_client_of_llama_server(tmp_path):
    flags = ["-c", "8192", "-np", "1", "--cache-ram", "0"]
    with servers.llama_server(servers.builtin_gguf(), *flags) as url, second_client(url, None):
        assert "Another program is using the server" in check(url, tmp_path)["reason"]
        done = labutils(
            "study", "--host", url, "--only", "1", "--tokens", 3000, cwd=tmp_path, python=IMPATIENT, expect=1
        )
    assert "Another program is using the server" in done.stderr and not list(tmp_path.glob("data/runs/*"))


@pytest.mark.long
def test_a_trial_that_another_client_cut_into_is_left_out_and_measured_again(ollama, tmp_path):
    intruders = []

    def answer(request):
        chat = request.chat
        if chat and not intruders and len(text := chat["messages"][0]["content"]) > 900 and not text.isascii():
            theirs = chat | {"messages": [{"role": "user", "content": "word " * 2_500}]}
            intruders.append(threading.Timer(0.02, fakes.forward, [ollama, request, theirs]))
            intruders[0].start()  # it queues behind case A, and takes the cache before case B
        return fakes.forward(ollama, request)

    with fakes.serving(answer) as shim:
        sizes = ["--model", "builtin", "--tokens", "6000", "--repeats", "1", "--only", "speedup"]
        labutils("study", "--host", shim, *sizes, "--run", "run", cwd=tmp_path)
    run = load_run(tmp_path / "run")
    assert run.left_out.other_client.sum() == 1 and not run.trials.other_client.any()
    assert run.outcomes["speedup"].measured > 10


@pytest.mark.long
def test_a_server_that_unloads_after_every_request_is_not_taken_for_another_client(tmp_path):
    with servers.ollama(tmp_path / "home", OLLAMA_KEEP_ALIVE="0") as url:
        result = check(url, tmp_path, "--model", "builtin")
    assert result["verdict"] == "not_working" and "unloads the model" in result["reason"]


@pytest.mark.long
def test_two_studies_take_turns_and_a_check_keeps_out(ollama, tmp_path):
    arguments = ["study", "--host", ollama, *SMALL, "--only", "speedup", "--run"]
    with start(*arguments, "first", cwd=tmp_path) as first:
        wait_for((tmp_path / "first/run.json").exists)
        with start(*arguments, "second", cwd=tmp_path) as second:
            assert "Another labutils" in check(ollama, tmp_path, "--model", "builtin")["reason"]
            first.communicate()
            assert "Waiting for it to finish" in second.communicate()[0]
    assert first.returncode == second.returncode == 0
    assert all(claims_of(tmp_path / name)["speedup"]["measured"] > 10 for name in ("first", "second"))
