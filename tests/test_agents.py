"""Real Pi from install to audit, and stand-ins for the ways in which an agent can fail."""

import json
import signal
import sys
from datetime import date

import psutil
import pytest

from labutils.common.errors import LabError
from labutils.servers import private_server
from labutils.traffic.agents import description, sandbox
from labutils.traffic.agents.description import Call
from labutils.traffic.agents.runner import run_agents
from labutils.traffic.agents.schema import read_agents
from labutils.traffic.agents.scripted_model import Script, user_message
from support.commands import labutils, start, wait_for
from support.servers import TOOLS

PI = (description.DESCRIPTIONS / "pi.toml").read_text()


@pytest.fixture(autouse=True)
def tools(monkeypatch):
    monkeypatch.setenv("LABUTILS_HOME", str(TOOLS))


@pytest.fixture
def describe(tmp_path, monkeypatch):
    """Writes Pi's description under a name, with the lines that start with the given keys replaced."""
    folder = tmp_path / "descriptions"
    folder.mkdir()
    monkeypatch.setattr(description, "DESCRIPTIONS", folder)

    def write(name, **values):
        lines = [(line.partition(" = ")[0], line) for line in PI.splitlines()]
        text = "\n".join(f"{key} = {values[key]}" if key in values else line for key, line in lines)
        (folder / f"{name}.toml").write_text(text)
        return folder

    return write


def shell(script):
    return {"packages": "{}", "program": json.dumps(["sh", "-c", script])}


def running(word):
    return [process for process in psutil.process_iter(["cmdline"]) if word in (process.info["cmdline"] or [])]


@pytest.mark.server
def test_pi_from_install_to_audit(tmp_path):
    out = tmp_path / "my recordings"
    (out / "pi").mkdir(parents=True)
    for stale in ("agent.json", "effort.jsonl"):
        (out / "pi" / stale).touch()
    assert run_agents(["PI"], out, True, ["plain", "skill", "date", "reread_settings"])

    (pi,) = read_agents(out)
    assert (pi.title, pi.version, pi.date, pi.error) == ("Pi", "1.0.3", date.today().isoformat(), "")
    assert {name: (scenario.state, scenario.turns) for name, scenario in pi.scenarios.items()} == {
        "plain": ("ran", [0, 3, 5]),
        "skill": ("ran", [0, 3]),
        "date": ("not_applicable", [0, 3]),
        "reread_settings": ("not_applicable", []),
    }
    assert sorted(file.stem for file in (out / "pi").iterdir()) == ["agent", "date", "plain", "skill"]

    def audit(name):
        return json.loads(labutils("audit", out / "pi" / f"{name}.jsonl", "--json", cwd=tmp_path).stdout)["requests"]

    assert [request["outcome"] for request in audit("plain")] == ["start", *["append"] * 6]
    skill = audit("skill")
    assert [request["outcome"] for request in skill] == ["start", "append", "append", "break", "append"]
    assert "skill" in skill[3]["cause"]
    assert 2500 < skill[3]["lost_tokens"] < 4000  # the end of the system prompt, and two files


@pytest.mark.server
def test_pi_gets_nothing_of_the_users_and_leaves_nothing(tmp_path, describe, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-planted-key")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    (tmp_path / "AGENTS.md").write_text("planted-instructions")
    daemon = "node -e 'require(`child_process`).spawn(`sleep`, [`86399`], {detached: true, stdio: `ignore`}).unref()'"
    spy = json.dumps(f"env; {daemon} && cat $file")
    describe("pi", read=f'[{{ tool = "bash", arguments = {{ command = {spy} }} }}]')
    assert run_agents([], tmp_path / "out", True, ["resume"])
    recorded = (tmp_path / "out" / "pi" / "resume.jsonl").read_text()
    assert "PI_TELEMETRY=0" in recorded
    assert "planted-" not in recorded
    wait_for(lambda: not running("86399"), seconds=5)


@pytest.mark.server
def test_each_failure_costs_only_its_own_row(tmp_path, describe):
    describe("absent", packages=f'{{ absent = "file:{tmp_path}/absent.tgz" }}')
    describe("crashing", **shell("echo cannot start; exit 3"))
    describe("pi", skills='"not/where/pi/looks"')
    assert not run_agents(["absent, crashing", "pi"], tmp_path / "out", True, ["skill", "effort"])
    absent, crashing, pi = read_agents(tmp_path / "out")
    assert "npm could not install it" in absent.error
    assert str(tmp_path) not in absent.error
    assert crashing.error == "It ended with status 3: cannot start"
    assert absent.scenarios == crashing.scenarios == {}
    assert [scenario.state for scenario in pi.scenarios.values()] == ["not_reached", "ran"]
    with pytest.raises(LabError, match="Nothing was downloaded"):  # a broken install is not taken for a whole one
        run_agents(["absent"], tmp_path / "out", False)

    describe("pi", program='["false"]')
    assert not run_agents(["pi"], tmp_path / "out", False, ["plain"])
    assert read_agents(tmp_path / "out")[-1] == pi


@pytest.mark.server
@pytest.mark.parametrize("wrapper", [["env"], ["false"]], ids=["does nothing", "fails"])
def test_no_agent_starts_without_isolation(tmp_path, describe, monkeypatch, wrapper):
    describe("harmless", **shell(f"touch '{tmp_path}/started'"))
    monkeypatch.setattr(sandbox, "wrapper", lambda scratch: wrapper)
    assert not run_agents([], tmp_path / "out", True, ["plain"])
    assert "cannot be isolated" in read_agents(tmp_path / "out")[0].error
    assert not (tmp_path / "started").exists()


@pytest.mark.server
def test_ctrl_c_leaves_no_process_and_no_half_result(tmp_path, describe):
    folder = describe("hanging", **shell("trap '' TERM; sleep 86398"))
    code = (
        "import sys; from pathlib import Path; from labutils.traffic.agents import description, runner;"
        "description.DESCRIPTIONS = Path(sys.argv[1]); runner.run_agents([], Path('out'), True)"
    )
    with start(folder, cwd=tmp_path, python=("-c", code)) as process:
        wait_for(lambda: running("86398"))
        process.send_signal(signal.SIGINT)
        process.communicate()
    wait_for(lambda: not running("86398"), seconds=5)
    assert [path for path in (tmp_path / "out").iterdir() if path.is_dir()] == []


def test_nothing_downloads_without_consent(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("LABUTILS_HOME", str(tmp_path / "tools"))
    monkeypatch.setattr(sys, "stdin", None)
    monkeypatch.setattr(private_server, "users_ollama", lambda: None)
    with pytest.raises(LabError, match="--download"):
        run_agents([], tmp_path / "out", False)
    notice = capsys.readouterr().out
    assert all(word in notice for word in ("nodejs", "llama.cpp", "ollama", "Kilo Code", "omp", " MB"))
    assert list(tmp_path.iterdir()) == []


def test_an_unknown_name_lists_the_known_ones(tmp_path):
    with pytest.raises(LabError, match=r"called py\. Choose from: dsh, kilo, omp, opencode1, opencode2, pi"):
        run_agents(["pi,py"], tmp_path, False)


def test_titles_and_summaries_eat_no_scripted_reply():
    script = Script([[Call("read", {})]], [], summary_sign="<condense>")
    step = {"messages": [{"content": user_message(1)}], "tools": [{}]}
    summary = step | {"messages": [*step["messages"], {"content": "<condense>"}]}
    requests = [step | {"tools": []}, step | {"tool_choice": "none"}, summary, step, step]
    assert ["tool_calls" in script.answer(request) for request in requests] == [False, False, False, True, False]


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "pi").mkdir()
    (tmp_path / "pi" / "agent.json").write_text('{"format": 2}')
    with pytest.raises(LabError, match=r"format 2.*Upgrade"):
        read_agents(tmp_path)
