"""SIGKILL for the study, its server and the recorder, each at 20 random moments. Exits with 1 if anything is lost."""

import random
import re
import signal
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil
import requests

from labutils import load_run
from labutils.runs import run_folder
from labutils.traffic.audit.auditor import audit
from support import fakes, talks
from support.commands import PRIVATE, all_gone, labutils, start, wait_for

MOMENTS, moments = 20, random.Random(7)
STUDY = ["study", "--model", "builtin", "--tokens", "3000", "--repeats", "100", "--only", "speedup", "--run", "run"]


def kill_the_study(study, children):
    study.kill()


def kill_the_server(study, children):
    for child in children:
        with suppress(psutil.Error):
            if child.name() == "ollama" and "serve" in child.cmdline():
                return child.kill()
    return study.terminate()  # there is no server yet


for kill in (kill_the_study, kill_the_server):
    with tempfile.TemporaryDirectory() as scratch:
        run, before = Path(scratch, "run"), {}
        for _ in range(MOMENTS):
            with start(*STUDY, python=PRIVATE, cwd=scratch) as study:
                time.sleep(moments.uniform(0.3, 5))
                children = psutil.Process(study.pid).children(recursive=True)
                kill(study, children)
                _, errors = study.communicate(timeout=60)
            assert "Traceback" not in errors, errors
            wait_for(lambda: all_gone(children), 30)  # noqa: B023
            trials, _ = run_folder.read_trials(run)
            assert all(trials.get(key) == trial for key, trial in before.items())
            before = trials
        labutils(*STUDY, python=PRIVATE, cwd=scratch)
        assert before and before.keys() <= run_folder.read_trials(run)[0].keys() and not load_run(run).missing
        print(
            f"{kill.__name__}: {len(before)} trials kept through {MOMENTS} kills, no process left, and the run finished"
        )

with (
    fakes.serving(lambda _: (200, fakes.openai_stream({"prompt_tokens": 900}))) as upstream,
    tempfile.TemporaryDirectory() as scratch,
):
    *_, request = talks.conversation(100, words=400)
    finished = set()
    for round_ in range(MOMENTS):
        with start("record", "--upstream", upstream, "--port", "0", "--out", "r.jsonl", cwd=scratch) as recorder:
            url = re.search(r"http://[\d.:]+", recorder.stdout.readline())[0]
            threading.Timer(moments.uniform(0.01, 0.3), recorder.send_signal, [signal.SIGKILL]).start()
            with suppress(requests.RequestException):
                for number in range(10**6):
                    if (
                        b"[DONE]"
                        in requests.post(
                            f"{url}/v1/chat/completions", json=request | {"model": (name := f"{round_}-{number}")}
                        ).content
                    ):
                        finished.add(name)
    assert finished and finished <= {turn.model for turn in audit([Path(scratch, "r.jsonl")]).turns}
    print(f"kill_the_recorder: all {len(finished)} finished exchanges are readable after {MOMENTS} kills")
