"""Gives an agent a toy project and a scratch home, and takes it through its turns. Runs inside the sandbox."""

import json
import secrets
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import chdir, contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

from labutils.common.errors import LabError
from labutils.common.processes import free_port, tied_process
from labutils.traffic.agents import install, scenarios
from labutils.traffic.agents.description import DESCRIPTIONS, Agent, Call, fill_in
from labutils.traffic.agents.scenarios import Sitting
from labutils.traffic.agents.scripted_model import CHILD_TASK, Script, user_message

COMMAND_TIMEOUT_S = 300
_INSTRUCTIONS = "# Toy project\n\nThe stock lists are in src. Change none of them.\n"


def last_words(log: Path) -> str:
    return " ".join(log.read_text(errors="replace").split())[-300:]


def _write(file: Path, content: Any) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(content if isinstance(content, str) else json.dumps(content))  # JSON is also YAML


class Driver:
    def __init__(self, name: str, agent: Agent, scratch: Path) -> None:
        self.agent, self.scratch, self.today = agent, scratch, scenarios.local_time()
        self.home, self.project = scratch / "home", scratch / "project"
        self.values: dict[str, Any] = install.platform_names() | {
            "modules": str(install.folder_of(name) / "node_modules"),
            "descriptions": str(DESCRIPTIONS),
            "home": str(self.home),
            "project": str(self.project),
            "python": sys.executable,
            "mcp_script": str(DESCRIPTIONS / "mcp_server.py"),
            "mcp_name": scenarios.MCP_SERVER,
            "child_task": CHILD_TASK,
            "password": secrets.token_hex(),
            "model": "lab-model",
            "window": 200_000,
        }
        # Built from nothing, so that no key or setting of the user's comes along.
        self.env = {
            "HOME": str(self.home),
            "TMPDIR": str(self.home / "tmp"),
            "PATH": install.runtime_path(),
            "SHELL": "/bin/bash",
            "LANG": "en_US.UTF-8" if sys.platform == "darwin" else "C.UTF-8",
            "NO_COLOR": "1",
            "DO_NOT_TRACK": "1",
            "npm_config_offline": "true",
        }
        for file in [*"abcd", scenarios.CHILD_FILE, *scenarios.BIG_FILES]:
            _write(self._source(file), scenarios.file_text(file))
        _write(self.project / "AGENTS.md", _INSTRUCTIONS)
        self._add_skill("audit-boxes")  # so that a later one extends a list, as it would for most users
        self.run(["git", "init", "--quiet"], self.env)

    def _source(self, file: str) -> Path:
        return self.project / "src" / f"{file}.txt"

    def _add_skill(self, name: str) -> None:
        text = f"---\nname: {name}\ndescription: Use when the user asks for {name}.\n---\nRead the lists.\n"
        _write(self.project / self.agent.skills / name / "SKILL.md", text)

    def _calls(self, steps: Sequence[str]) -> list[Call]:
        return [
            Call(call.tool, fill_in(call.arguments, self.values | {"file": str(self._source(step))}))
            for step in steps
            for call in self.agent.calls.get(step, self.agent.calls["read"])
        ]

    def script(self, turns: Sequence[Sequence[str]]) -> Script:
        child = [scenarios.CHILD_FILE, *(["end_child"] if "end_child" in self.agent.calls else [])]
        return Script([self._calls(turn) for turn in turns], self._calls(child), self.agent.summary_sign)

    def converse(self, url: str, sittings: Sequence[Sitting]) -> None:
        done = 0
        for sitting in sittings:
            messages = [user_message(done + number) for number in range(1, len(sitting.turns) + 1)]
            self._run_process(
                self.values | {"url": f"{url}/v1", "messages": messages}, sitting.switches, resumed=done > 0
            )
            done += len(messages)

    def _run_process(self, values: dict[str, Any], switches: Sequence[str], resumed: bool) -> None:
        if "skill" in switches:
            self._add_skill(scenarios.NEW_SKILL)
        if "instructions" in switches:
            _write(self.project / "AGENTS.md", f"{_INSTRUCTIONS}{scenarios.NEW_INSTRUCTION}\n")
        if "small_window" in switches:
            values["window"] = 40_000
        values |= {"effort": "low" if "low_effort" in switches else "high", "port": str(free_port())}
        hours_ahead = (self.today.utcoffset() or timedelta()) // timedelta(hours=1)
        if "tomorrow" in switches:
            hours_ahead += 24
        first = self.agent.launch([*switches, "resume" if resumed else "start"], values)
        later = self.agent.launch([*switches, "resume"], values)
        for path, content in first.files.items():
            _write(self.home / path, content)
        env = self.env | first.env | {"TZ": f"Etc/GMT{-hours_ahead:+}"}  # these zones' signs are reversed
        program, live, messages = fill_in(self.agent.program, values), self.agent.live, values["messages"]
        if live is None or len(messages) == 1:
            self.run([*program, *first.args, *(live.alone if live else []), *messages], env)
            return
        with self._serving([*program, *fill_in(live.serve, values)], env, int(values["port"])):
            for number, message in enumerate(messages):
                self.run([*program, *(later if number else first).args, *fill_in(live.attach, values), message], env)

    def run(self, command: list[str], env: dict[str, str]) -> str:
        log = self.scratch / "agent.log"
        try:
            with chdir(self.project), tied_process(command, env, log) as process:
                status = process.wait(COMMAND_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            raise LabError(f"It did not finish within {COMMAND_TIMEOUT_S} s: {last_words(log)}") from None
        if status:
            raise LabError(f"It ended with status {status}: {last_words(log)}")
        return log.read_text(errors="replace")

    @contextmanager
    def _serving(self, command: list[str], env: dict[str, str], port: int) -> Iterator[None]:
        log, deadline = self.scratch / "server.log", time.monotonic() + COMMAND_TIMEOUT_S
        with chdir(self.project), tied_process(command, env, log) as process:
            while not _listening(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise LabError(f"Its server did not start: {last_words(log)}")
                time.sleep(0.1)
            yield


def _listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
