"""The process that the sandbox starts: it checks the isolation, then runs one scenario or one real server."""

import json
import sys
from pathlib import Path

import msgspec

from labutils.common.errors import LabError
from labutils.traffic.agents import sandbox
from labutils.traffic.agents.description import Agent
from labutils.traffic.agents.driver import Driver
from labutils.traffic.agents.scenarios import SCENARIOS, check_recording, scenario_for
from labutils.traffic.agents.schema import Accounting, ScenarioRun, ServerKind
from labutils.traffic.agents.scripted_model import scripted_model
from labutils.traffic.record.proxy import recording


class Job(msgspec.Struct):
    name: str
    agent: Agent
    task: str  # a scenario, or a kind of server
    recording: str


class JobResult(msgspec.Struct):
    scenario: ScenarioRun | None = None
    accounting: Accounting | None = None
    error: str = ""


def _work(job: Job, scratch: Path) -> JobResult:
    driver, file = Driver(job.name, job.agent, scratch), Path(job.recording)
    if job.task not in SCENARIOS:
        from labutils.traffic.agents.accounting import account  # brings in numpy

        return JobResult(accounting=account(driver, msgspec.convert(job.task, ServerKind), file))
    scenario = scenario_for(job.task, job.agent)
    with scripted_model(driver.script(scenario.turns)) as model, recording(model, file) as url:
        driver.converse(url, scenario.sittings)
    requests = [json.loads(line)["request"] or {} for line in file.read_bytes().splitlines()]
    return JobResult(scenario=check_recording(job.task, job.agent, requests, driver.today))


def main(scratch: Path) -> None:
    try:
        sandbox.verify(scratch)
        job_result = _work(msgspec.json.decode((scratch / "job.json").read_bytes(), type=Job), scratch)
    except LabError as error:
        job_result = JobResult(error=str(error))
    (scratch / "job_result.json").write_bytes(msgspec.json.encode(job_result))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
