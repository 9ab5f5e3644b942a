"""Installs the picked agents, starts a sandbox for each scenario, and files the results."""

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from datetime import date
from pathlib import Path
from typing import get_args

import msgspec
from filelock import FileLock

from labutils.common import paths
from labutils.common.errors import LabError
from labutils.common.files import write_json
from labutils.common.privacy import scrub
from labutils.common.processes import tied_process
from labutils.servers import conda
from labutils.traffic.agents import install, sandbox
from labutils.traffic.agents.description import Agent, pick_agents
from labutils.traffic.agents.driver import last_words
from labutils.traffic.agents.scenarios import SCENARIOS
from labutils.traffic.agents.schema import AGENT_FILE, AgentRun, ScenarioRun, ServerKind
from labutils.traffic.agents.worker import Job, JobResult

JOB_TIMEOUT_S = 1800


def run_agents(names: Sequence[str], out: Path, download: bool, scenarios: Sequence[str] | None = None) -> bool:
    """Record the named agents, or all, and return whether each ran every scenario that applies to it.

    Naming `scenarios` runs only those, and nothing against real servers.
    """
    agents, out = pick_agents(names), out.absolute()
    if unknown := [name for name in scenarios or [] if name not in SCENARIOS]:
        raise LabError(f"There is no scenario called {unknown[0]}. Choose from: {', '.join(SCENARIOS)}.")
    install.confirm_download(agents, not scenarios and any(agent.accounting for agent in agents.values()), download)
    succeeded = True
    out.mkdir(parents=True, exist_ok=True)
    with FileLock(out / ".lock"):  # a second run waits its turn
        for name, agent in agents.items():
            result = _run_and_file(name, agent, out, scenarios)
            states = {scenario.state for scenario in result.scenarios.values()}
            succeeded &= not result.error and states <= {"ran", "not_applicable"}
    print(f"Recordings: {out}")
    return succeeded


def _run_and_file(name: str, agent: Agent, out: Path, scenarios: Sequence[str] | None) -> AgentRun:
    result = AgentRun(
        name=name, title=agent.title, version=agent.version, date=date.today().isoformat(), settings=agent.settings
    )
    folder, partial = out / name, out / f".{name}.partial"
    if folder.exists() and not (folder / AGENT_FILE).exists():
        raise LabError(f"{folder} holds something other than an agent's results. Move it away.")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    print(f"{agent.title} {agent.version}", flush=True)
    try:
        try:
            _check_sandbox()
            install.install(name, agent)
            _run_scenarios(result, agent, partial, scenarios or list(SCENARIOS))
            if agent.accounting and not scenarios:
                _run_real_servers(result, agent, partial / "accounting")
        except LabError as error:
            print(f"  {error}", flush=True)
            result.error = scrub(str(error))
        if not result.scenarios and any(folder.glob("*.jsonl")):
            print("  Its earlier results are kept.")
        else:
            write_json(partial / AGENT_FILE, result)
            if folder.exists():  # moved aside first, so that no reader meets half of it
                folder.rename(partial / ".replaced")
            partial.rename(folder)
            shutil.rmtree(folder / ".replaced", ignore_errors=True)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return result


def _check_sandbox() -> None:
    """Raise if no sandbox can be had here, so that nothing is downloaded in vain."""
    with sandbox.scratch_folder() as scratch:
        tried = subprocess.run([*sandbox.wrapper(scratch), "/usr/bin/true"], capture_output=True, text=True)
    if tried.returncode:
        raise sandbox.NotIsolated(tried.stderr.strip())


def _run_scenarios(result: AgentRun, agent: Agent, folder: Path, scenarios: Sequence[str]) -> None:
    for name in scenarios:
        if SCENARIOS[name].needs and SCENARIOS[name].needs not in agent.when:
            scenario = ScenarioRun("not_applicable", "It has no such setting.")
        else:
            file = folder / f"{name}.jsonl"
            job_result = _in_sandbox(Job(result.name, agent, name, str(file)))
            if job_result.error and not any(recorded.stat().st_size for recorded in folder.iterdir()):
                file.unlink(missing_ok=True)
                raise LabError(job_result.error)  # it has never sent a request, so the rest would fail alike
            scenario = job_result.scenario or ScenarioRun("failed", scrub(job_result.error))
        result.scenarios[name] = scenario
        print(f"  {name:16}{scenario.state.replace('_', ' ')}  {scenario.note}".rstrip(), flush=True)


def _run_real_servers(result: AgentRun, agent: Agent, folder: Path) -> None:
    for package, program in install.real_servers().items():
        conda.install(package, program)
    folder.mkdir()
    for kind in get_args(ServerKind):
        job_result = _in_sandbox(Job(result.name, agent, kind, str(folder / f"{kind}.jsonl")))
        if job_result.accounting:
            result.accounting.append(job_result.accounting)
        else:
            result.error = scrub(f"{result.error} Against {kind}: {job_result.error}".strip())
        print(f"  {kind:16}{job_result.error or 'ran'}", flush=True)


def _in_sandbox(job: Job) -> JobResult:
    with sandbox.scratch_folder() as scratch:
        write_json(scratch / "job.json", job)
        env = {key: os.environ[key] for key in ("PATH", "PYTHONPATH") if key in os.environ}
        env |= {"HOME": str(scratch / "home"), "LABUTILS_HOME": str(paths.tools())}
        command = [*sandbox.wrapper(scratch), sys.executable, "-P", "-m", Job.__module__, str(scratch)]
        log = scratch / "worker.log"
        try:
            with tied_process(command, env, log) as worker:
                if worker.wait(JOB_TIMEOUT_S):
                    return JobResult(error=f"The sandbox failed: {last_words(log)}")
        except subprocess.TimeoutExpired:
            return JobResult(error=f"It did not finish within {JOB_TIMEOUT_S} s.")
        return msgspec.json.decode((scratch / "job_result.json").read_bytes(), type=JobResult)
