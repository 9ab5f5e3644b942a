"""`labutils tune`, on real private servers."""

import json
import os
import shutil
import signal
import subprocess
from contextlib import suppress

import psutil
import pytest
import requests

from labutils import load_run
from labutils.common.errors import LabError
from labutils.servers.settings import candidates, instructions, shown
from support import servers, talks
from support.commands import PRIVATE, all_gone, labutils, pages_of, start, wait_for


def tuned(*options, cwd, **more):
    return json.loads(labutils("tune", "--json", *options, cwd=cwd, python=PRIVATE, **more).stdout)


def test_settings_are_taken_as_users_type_them_and_combined():
    for entry in ("num_parallel=1,2", "OLLAMA_NUM_PARALLEL = 1, 2", "num-parallel=1,2,1"):
        assert candidates.asked_candidates([entry], "ollama") == [{"OLLAMA_NUM_PARALLEL": n} for n in "12"]
    for entry in ("np=2", "-np=2", "--parallel=2", "PARALLEL=2"):
        assert candidates.asked_candidates([entry, "swa-full"], "llama-server") == [
            {"--parallel": "2", "--swa-full": ""}
        ]
    assert len(candidates.asked_candidates(["np=1,2", "cache_ram=0,1,2"], "llama-server")) == 6
    for entry in ("host=0.0.0.0", "models=a", "num_parallel=", "a=$(b)", "a=" + ",".join(map(str, range(30)))):
        with pytest.raises(LabError):
            candidates.asked_candidates([entry], "ollama")


def test_no_address_path_or_key_passes_for_a_setting():
    given = {"OLLAMA_HOST": "a", "OLLAMA_MODELS": "m", "OLLAMA_API_KEY": "k", "LLAMA_ARG_MODEL": "m", "HOME": "h"}
    kept = {"OLLAMA_KEEP_ALIVE": "1h", "OLLAMA_MAX_LOADED_MODELS": "1"}
    assert shown.settings_in(given | kept | {"OLLAMA_OTHER": "/a/b"}) == kept


def test_the_lines_for_a_terminal_give_the_server_those_settings(tmp_path):
    (tmp_path / "ollama").write_text("#!/bin/sh\nenv\n")
    (tmp_path / "ollama").chmod(0o755)
    settings = {"OLLAMA_NUM_PARALLEL": "2", "OLLAMA_KV_CACHE_TYPE": "q8_0"}
    on_a_mac, _, in_a_terminal = instructions.how_to_apply(settings, "ollama").values()
    env = subprocess.check_output(["sh", "-c", in_a_terminal], env={"PATH": f"{tmp_path}:/usr/bin:/bin"}, text=True)
    assert shown.settings_in(dict(line.split("=", 1) for line in env.splitlines())) == settings
    assert "launchctl setenv OLLAMA_NUM_PARALLEL 2" in on_a_mac
    assert "answers worse" in " ".join(instructions.other_costs(settings, {}))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["12_my_prompt", "tune"])
def test_the_references_findings_come_again_from_its_trials_with_no_server(name, tmp_path):
    run = shutil.copytree(servers.ROOT / "data/reference", tmp_path / "run")
    before = load_run(run).findings[name].items
    labutils(
        servers.ROOT / f"notebooks/{name}.ipynb",
        "out.ipynb",
        "-p",
        "run_dir",
        run,
        python=["-m", "papermill"],
        cwd=tmp_path,
    )
    shown_now = (tmp_path / "out.ipynb").read_text()
    assert before["finding"].text[:60] in shown_now and load_run(run).findings[name].items == before


@pytest.mark.server
@pytest.mark.long
def test_llama_servers_are_told_apart_and_the_running_one_is_only_read(tmp_path):
    with servers.llama_server(servers.builtin_gguf(), "-c", "8192", "-np", "1", "-cram", "0") as url:
        tried = ["--try", "np=1,2", "--try", "cache-ram=0,2048", "--only-tried"]
        result = tuned("--host", url, *tried, "--tokens", 5_000, "--run", "run", cwd=tmp_path)
        assert "id_task" not in requests.get(f"{url}/slots").text
    assert result["baseline"]["settings"] == {"--ctx-size": "8192", "--parallel": "1", "--cache-ram": "0"}
    assert result["confirmed"] and result["best"]["settings"]["--cache-ram"] == "2048"
    assert 2 * result["best"]["waiting_s"] < result["baseline"]["waiting_s"] and result["best"]["memory_mb"] > 10
    samples = load_run(tmp_path / "run").samples.query("case == 'conversation' and turn > 0 and stage == 'screening'")
    misses = (
        (samples.cached_reported < 1_000).groupby([samples.settings, samples.trial]).sum().groupby("settings").max()
    )
    assert sorted(misses) == [0, 0, 2, 7]
    assert "llama-server -m MODEL.gguf" in " ".join(pages_of(tmp_path / "run/report.pdf"))


@pytest.mark.server
@pytest.mark.long
def test_a_candidate_that_crashes_truncates_or_is_unknown_never_wins(tmp_path):
    sent = [
        request
        for request in talks.conversation(1, system=talks.text(4_500, "head"))
        for request in [request, talks.TITLE]
    ]
    options = ["--model", "builtin", "--only-tried", "--workload", talks.write(tmp_path / "PLANTED.jsonl", sent)]
    result = tuned(*options, "--try", "num_parallel=2", "--try", "multiuser_cache=1", "--run", "run", cwd=tmp_path)
    assert [entry["status"] for entry in result["tried"]] == ["worked", "truncates", "crashed (HTTP 500)"]
    assert not result["confirmed"] and result["best"] == result["baseline"]
    result = tuned(*options, "--try", "paralel=2", "--run", "run", cwd=tmp_path)
    assert result["tried"][-1]["status"] == "unknown to this version"
    assert not [file for file in (tmp_path / "run").rglob("*") if file.is_file() and b"PLANTED" in file.read_bytes()]


@pytest.mark.server
@pytest.mark.parametrize("ending", [pytest.param(signal.SIGINT, marks=pytest.mark.long), signal.SIGKILL])
def test_no_process_or_model_is_left_after_a_stop(ending, tmp_path):
    with start(
        "tune", "--model", "builtin", "--run", "run", cwd=tmp_path, python=PRIVATE, start_new_session=True
    ) as tune:
        wait_for((tmp_path / "run/trials.jsonl").exists)
        children = []

        def a_model_is_loaded():
            children[:] = psutil.Process(tune.pid).children(recursive=True)
            with suppress(psutil.Error):
                return any("runner" in child.cmdline() for child in children)

        wait_for(a_model_is_loaded)
        (os.killpg if ending == signal.SIGINT else os.kill)(tune.pid, ending)
        assert "Traceback" not in tune.communicate()[1]
    wait_for(lambda: all_gone(children), 30)
    assert not list((servers.TOOLS / "ollama-home").rglob(f"labutils-*-{tune.pid}-*"))
    assert not [child for child in children if list((servers.TOOLS / "ollama-home").rglob(f"labutils-*-{child.pid}-*"))]


@pytest.mark.server
@pytest.mark.long
def test_on_ollama_a_setting_with_a_third_of_the_waiting_is_found_and_confirmed(tmp_path):
    result = tuned("--model", "builtin", "--minutes", 5, cwd=tmp_path)
    assert result["confirmed"] and result["baseline"]["waiting_s"] > 3 * result["best"]["waiting_s"]
