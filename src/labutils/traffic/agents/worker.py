"""The process that the sandbox starts: it checks the isolation, then runs one scenario or one real server."""

import json
import sys
from pathlib import Path

import msgspec

from labutils.errors import LabError
from labutils.traffic.agents import sandbox
from labutils.traffic.agents.description import Agent
from labutils.traffic.agents.driver import Driver
from labutils.traffic.agents.model import scripted_model
from labutils.traffic.agents.scenarios import SCENARIOS, judge, scenario_for
from labutils.traffic.agents.schema import Accounting, ScenarioRun, ServerKind
from labutils.traffic.recorder import recording


class Job(msgspec.Struct):
    name: str
    agent: Agent
    task: str  # a scenario, or a kind of server
    recording: str


class Outcome(msgspec.Struct):
    scenario: ScenarioRun | None = None
    accounting: Accounting | None = None
    error: str = ""


def _work(job: Job, scratch: Path) -> Outcome:
    driver, file = Driver(job.name, job.agent, scratch), Path(job.recording)
    if job.task not in SCENARIOS:
        from labutils.traffic.agents.accounting import account  # brings in numpy

        return Outcome(accounting=account(driver, msgspec.convert(job.task, ServerKind), file))
    scenario = scenario_for(job.task, job.agent)
    with scripted_model(driver.script(scenario.turns)) as model, recording(model, file) as url:
        driver.converse(url, scenario.sittings)
    requests = [json.loads(line)["request"] or {} for line in file.read_bytes().splitlines()]
    return Outcome(scenario=judge(job.task, job.agent, requests, driver.today))


def main(scratch: Path) -> None:
    try:
        sandbox.verify(scratch)
        outcome = _work(msgspec.json.decode((scratch / "job.json").read_bytes(), type=Job), scratch)
    except LabError as error:
        outcome = Outcome(error=str(error))
    (scratch / "outcome.json").write_bytes(msgspec.json.encode(outcome))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
