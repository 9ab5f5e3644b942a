"""Verdicts that fail, servers that misbehave, and studies that are killed."""

import itertools
import json
import os
import pty
import secrets
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from labutils import load_run
from labutils.common.processes import free_port
from labutils.runs import run_folder
from labutils.runs.samples import DRIFT_PROBE
from support import fakes, servers
from support.commands import PRIVATE, SMALL, all_gone, claims_of, labutils, pages_of, start, wait_for
from support.neighbours import bursts

pytestmark = pytest.mark.server


def study(host, tmp_path, *more, expect=0):
    return labutils("study", "--host", host, *SMALL, "--run", "run", *more, cwd=tmp_path, expect=expect)


def trial_keys(folder):
    lines = (folder / "trials.jsonl").read_text().splitlines() if (folder / "trials.jsonl").exists() else []
    return [json.loads(line)["trial"]["key"] for line in lines if line.endswith("}}")]


@pytest.mark.long
def test_behind_a_shim_that_defeats_the_cache_the_speedup_is_not_reproduced(ollama, tmp_path):
    with fakes.rewriting(ollama, lambda text: f"{secrets.randbelow(10**9):09d} {text}") as shim:
        study(shim, tmp_path, "--only", "speedup,prefix_break", "--tokens", "5000", "--repeats", "1")
    claims = claims_of(tmp_path / "run")
    assert claims["speedup"]["verdict"] == claims["tail-edit"]["verdict"] == "not_reproduced"
    assert claims["head-break"]["verdict"] == "inconclusive"  # there was no cache to lose
    assert "did not work" in pages_of(tmp_path / "run/report.pdf")[0]


@pytest.mark.parametrize("kept", [150, 4000])
def test_behind_a_shim_that_truncates_there_is_an_error_and_no_number(ollama, tmp_path, kept):
    with fakes.rewriting(ollama, lambda text: text[:kept]) as shim:
        done = study(shim, tmp_path, expect=1)
    assert "silently cut" in done.stderr and not (tmp_path / "run").exists()


def test_truncation_that_starts_mid_study_stops_it(ollama, tmp_path):
    def late(text):
        return text[:500] if (tmp_path / "run/run.json").exists() and not text.isascii() else text

    with fakes.rewriting(ollama, late) as shim:
        done = study(shim, tmp_path, "--only", "speedup,prefill_cost", expect=1)
    assert done.stderr.count("silently cut") == 1
    assert all(claim["measured"] is None for claim in claims_of(tmp_path / "run").values())


@pytest.mark.parametrize(
    ("fault", "message"), [(None, "stopped answering"), ((200, b'{"done": false}\n'), "without marking it done")]
)
@pytest.mark.long
def test_a_failing_server_loses_no_trial_and_the_run_continues(ollama, tmp_path, fault, message):
    broken = True

    def answer(request):
        failing = broken and request.chat and len(trial_keys(tmp_path / "run")) >= 3
        return fault if failing else fakes.forward(ollama, request)

    with fakes.serving(answer) as shim:
        done = study(shim, tmp_path, "--only", "prefix_break", expect=1)
        assert done.stderr.count("Error:") == 1 and message in done.stderr
        assert shim not in " ".join(pages_of(tmp_path / "run/report.pdf"))
        kept, broken = trial_keys(tmp_path / "run"), False
        study(shim, tmp_path)
    assert len(kept) == 3 and trial_keys(tmp_path / "run")[:3] == kept
    assert claims_of(tmp_path / "run")["head-break"]["n"] == 2


@pytest.mark.long
def test_a_busy_server_restarts_the_trial_with_a_new_nonce(ollama, tmp_path):
    prompts = []

    def answer(request):
        if (chat := request.chat) and len(text := chat["messages"][0]["content"]) > 900 and not text.isascii():
            prompts.append(text)
            if len(prompts) == 2:
                return 429, {}, {"Retry-After": "0"}
        return fakes.forward(ollama, request)

    with fakes.serving(answer) as shim:
        study(shim, tmp_path, "--only", "speedup", "--repeats", "1")
    first, again, *_ = (len(list(same)) for _, same in itertools.groupby(prompts))
    assert first == 2 < again
    assert (load_run(tmp_path / "run").experiment("cases_a_to_e").case == "A: cold").sum() == 1


@pytest.mark.long
def test_after_sigkill_nothing_is_left_running_and_the_study_continues(tmp_path):
    arguments = ["study", *SMALL, "--only", "speedup,prefix_break", "--run", "run"]
    with start(*arguments, python=PRIVATE, cwd=tmp_path) as first:
        wait_for(lambda: psutil.Process(first.pid).children())  # it holds the lock, and has written nothing yet
        assert "Another study" in labutils(*arguments, python=PRIVATE, cwd=tmp_path, expect=1).stderr
        wait_for(lambda: len(trial_keys(tmp_path / "run")) >= 4)
        children = psutil.Process(first.pid).children(recursive=True)
        first.kill()
        wait_for(lambda: all_gone(children), 30)
    assert len(children) >= 3  # the server, its watcher and the kernel
    kept = (tmp_path / "run/trials.jsonl").read_bytes()
    with (tmp_path / "run/trials.jsonl").open("a") as file:
        file.write('{"crc32": 1, "tri')
    created_models = servers.TOOLS / "ollama-home/models/manifests"
    assert list(created_models.rglob(f"labutils-*-{first.pid}-builtin/latest"))  # the kill left its model behind

    labutils("study", "--run", "run", python=PRIVATE, cwd=tmp_path)
    assert (tmp_path / "run/trials.jsonl").read_bytes().startswith(kept)
    run = load_run(tmp_path / "run")
    attempts = [trial for trial in run_folder.read_trials(run.folder)[0].values() if trial.experiment != DRIFT_PROBE]
    assert len(attempts) == len(run.records) + len(run.left_out)  # no trial that counted was measured twice
    assert not run.missing and claims_of(tmp_path / "run")["head-break"]["n"] == 2
    assert not list(created_models.rglob("labutils-*/latest"))

    refused = labutils("study", "--run", "run", "--tokens", "4000", python=PRIVATE, cwd=tmp_path, expect=1)
    assert "--tokens was 3000, is now 4000" in refused.stderr


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.long
def test_an_interrupt_stops_the_private_server(tmp_path, ending):
    with start(
        "study",
        "--only",
        "depth",
        "--minutes",
        "2",
        "--run",
        "run",
        python=PRIVATE,
        cwd=tmp_path,
    ) as process:
        wait_for(lambda: trial_keys(tmp_path / "run"))
        children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(ending)
        out, err = process.communicate(timeout=60)
    assert process.returncode == 130 and "Traceback" not in err and "--run run" in err
    assert "llama3.2:1b is not installed" in out
    assert len(children) >= 3
    wait_for(lambda: all_gone(children), 30)


def test_the_users_own_ollama_runs_with_their_models_and_prunes_nothing(tmp_path):
    stray = tmp_path / ".ollama/models/blobs" / f"sha256-{'0' * 64}"
    stray.parent.mkdir(parents=True)
    stray.write_text("a layer that only a newer Ollama knows")
    os.utime(stray, (0, 0))
    path = f"{Path(servers.program('ollama', 'ollama')).parent}:{os.environ['PATH']}"
    env = {"HOME": str(tmp_path), "PATH": path, "OLLAMA_MODELS": "", "LABUTILS_HOME": str(tmp_path / "tools")}
    theirs = ("-c", PRIVATE[1].replace("private_server.users_ollama = lambda: None; ", ""))
    assert "started for this check" in labutils("check", python=theirs, cwd=tmp_path, env=env).stdout
    assert list(stray.parent.iterdir()) == [stray] and (tmp_path / ".ollama/models/manifests").is_dir()
    assert not (tmp_path / "tools/ollama").exists()


@pytest.mark.long
def test_reads_too_short_to_time_refute_nothing(ollama, tmp_path):
    study(ollama, tmp_path, "--only", "speedup", "--tokens", "256", "--repeats", "1")
    assert claims_of(tmp_path / "run")["speedup"]["verdict"] == "inconclusive"


def test_another_model_is_never_mixed_in(ollama, run_copy):
    servers.import_smollm(ollama)
    done = labutils("study", "--host", ollama, "--model", servers.SMOLLM, "--run", run_copy, cwd=run_copy, expect=1)
    assert "the model was builtin" in done.stderr


def test_mistakes_get_one_line_and_leave_nothing(ollama, tmp_path):
    (tmp_path / "full").mkdir()
    (tmp_path / "full/notes.txt").touch()
    for arguments, message in [
        (["--host", f"127.0.0.1:{free_port()}"], "No server answers"),
        (["--host", ollama, "--model", "nothing:1b"], "does not have nothing:1b"),
        (["--host", ollama, "--model", "builtin", "--depth-model", "nothing"], "does not have nothing"),
        (["--host", ollama, "--run", "full"], "holds other files"),
        (["--host", ollama, "--only", "sped"], "no notebook 'sped'"),
    ]:
        (line,) = labutils("study", *arguments, cwd=tmp_path, expect=1).stderr.splitlines()
        assert message in line
    assert not list(tmp_path.glob("data/runs/*"))


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.long
def test_a_full_disk_gives_one_message(ollama, tmp_path):
    study(ollama, tmp_path, "--only", "setup")
    (tmp_path / "run/trials.jsonl").symlink_to("/dev/full")
    done = study(ollama, tmp_path, "--only", "speedup,depth", expect=1)
    assert done.stderr.count("The disk is full") == 1


@pytest.mark.parametrize(("typed", "pulls"), [(b"y\n", 1), (b"\n", 0), (None, 0)])
def test_a_default_model_is_downloaded_only_on_the_users_word(ollama, tmp_path, typed, pulls):
    pulled = []

    def answer(request):
        if request.path == "/api/ps":  # a model that an earlier test left loaded would be checked instead
            return 200, {}
        if request.path == "/api/pull":
            pulled.append(request.raw)
            return 200, b'{"digest": "a", "total": 9, "completed": 3}\n{"error": "no route"}\n'
        return fakes.forward(ollama, request)

    keyboard, terminal = pty.openpty()
    os.write(keyboard, typed or b"")
    with fakes.serving(answer) as shim:
        done = labutils(
            "check", "--host", shim, cwd=tmp_path, stdin=terminal if typed else subprocess.DEVNULL, expect=None
        )
    os.close(keyboard), os.close(terminal)
    assert len(pulled) == pulls
    assert ("2.5 GB" in done.stdout + done.stderr) == bool(typed)
    assert "Could not download qwen3:4b" in done.stderr if pulls else "built-in model" in done.stdout


@pytest.mark.long
def test_a_busy_machine_is_never_reported_as_clean(ollama, tmp_path):
    with bursts(busy_s=600, period_s=600):
        study(ollama, tmp_path, "--only", "depth", "--depth", "6000")
    assert load_run(tmp_path / "run").experiment("grow_and_break").disturbed.all()
    assert "other programs were busy" in " ".join(claims_of(tmp_path / "run")["depth-128k"]["notes"])
    assert "other programs were busy" in pages_of(tmp_path / "run/report.pdf")[0]

    study(ollama, tmp_path, "--only", "depth", "--depth", "6000")  # now that it is calm
    run = load_run(tmp_path / "run")
    assert not run.experiment("grow_and_break").disturbed.any() and "grow_and_break" in set(run.left_out.experiment)
