"""`labutils record -- AGENT`, with stand-ins that read each real agent's settings, and in a terminal."""

import json
import os
import pty
import shlex
import signal
import sys

import pytest

from labutils.common.processes import free_port
from support import fakes
from support.commands import labutils, start

SENDS = """
import json, os, re, sys, urllib.request
arguments = " ".join(sys.argv[1:])
url = {}
messages = []
for text in ("hello", "more"):
    messages += [{{"role": "assistant", "content": "OK"}}] * bool(messages) + [{{"role": "user", "content": text}}]
    body = json.dumps({{"model": "m", "messages": messages}}).encode()
    urllib.request.urlopen(url + "/chat/completions", body).read()
print("the agent said", sys.argv[-1])
sys.exit(3)
"""
FINDS_ITS_SERVER = {
    "claude": 'json.loads(sys.argv[2])["env"]["ANTHROPIC_BASE_URL"] + "/v1"',
    "codex": """re.search('base_url="(.*?)"', arguments)[1]""",
    "qwen": 'sys.argv[sys.argv.index("--openai-base-url") + 1]',
    "aider": 're.search(r"OPENAI_API_BASE=(\\S+)", arguments)[1]',
    "opencode": 'json.loads(os.environ["OPENCODE_CONFIG_CONTENT"])["provider"].popitem()[1]["options"]["baseURL"]',
    "pi": """re.findall('"baseUrl": "(.*?)"', open(sys.argv[2]).read())[-1]""",
    "any other": 'os.environ["OPENAI_BASE_URL"]',
}


@pytest.fixture
def upstream():
    with fakes.serving(lambda request: (200, fakes.openai_stream({"prompt_tokens": 9}))) as url:
        yield url


def program(folder, name, code):
    command = shlex.join([sys.executable, "-c", code])  # a #! line cannot hold a path with a space
    (folder / name).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    (folder / name).chmod(0o755)
    return folder / name


@pytest.mark.parametrize("name", FINDS_ITS_SERVER)
def test_an_agent_is_pointed_at_the_recorder_and_its_settings_stay_as_they_were(name, upstream, tmp_path):
    own, other = upstream.replace("127.0.0.1", "localhost") + "/v1", "https://elsewhere.example/v1"
    providers = {
        "mine": {"baseUrl": own, "options": {"baseURL": own}},
        "paid": {"baseUrl": other, "options": {"baseURL": other}},
    }
    settings = {
        tmp_path / ".config/opencode/opencode.jsonc": f"// mine\n{json.dumps({'provider': providers})}",
        tmp_path / ".pi/agent/models.json": json.dumps({"providers": providers}),
    }
    for file, text in settings.items():
        file.parent.mkdir(parents=True)
        file.write_text(text)
    agent = program(tmp_path, name, SENDS.format(FINDS_ITS_SERVER[name]))
    named = [] if name in ("opencode", "pi") else ["--upstream", upstream]
    env = {"HOME": str(tmp_path), "XDG_CONFIG_HOME": ""}
    done = labutils("record", *named, "--", agent, "--model", "mine/m", "a; $b", cwd=tmp_path, env=env, expect=3)
    assert done.stdout.startswith("the agent said a; $b\n") and "The requests only append" in done.stdout
    assert {file: file.read_text() for file in settings} == settings
    assert (tmp_path / "data/recordings/.gitignore").read_text() == "*\n"


def test_an_agent_that_goes_round_the_recorder_gets_no_all_clear(upstream, tmp_path):
    agent = program(tmp_path, "quiet", "")
    assert (
        "Nothing was checked" in labutils("record", "--upstream", upstream, "--", agent, cwd=tmp_path, expect=1).stderr
    )
    assert "no program absent" in labutils("record", "--", "absent", cwd=tmp_path, expect=1).stderr
    gone = f"127.0.0.1:{free_port()}"
    assert "No server answers" in labutils("record", "--upstream", gone, "--", agent, cwd=tmp_path, expect=1).stderr


def test_the_agent_keeps_the_terminal_and_ctrl_c_does_not_end_the_recording(upstream, tmp_path):
    waits = """
import signal, sys
signal.signal(signal.SIGINT, lambda *_: None)
print(sys.stdin.isatty(), flush=True)
input()
"""
    agent = program(tmp_path, "agent", waits + SENDS.format(FINDS_ITS_SERVER["any other"]))
    keyboard, terminal = pty.openpty()
    with start(
        "record", "--upstream", upstream, "--", agent, cwd=tmp_path, stdin=terminal, start_new_session=True
    ) as run:
        assert run.stdout.readline() == "True\n"
        os.killpg(run.pid, signal.SIGINT)
        os.write(keyboard, b"go on\n")
        assert "The requests only append" in run.stdout.read() and run.wait() == 3
    os.close(keyboard)
    os.close(terminal)
