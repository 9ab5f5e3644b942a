"""The scenarios, written once for all agents, and the checks that each change reached the prompt."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, timezone
from itertools import pairwise

from labutils.clients.usage import Json
from labutils.traffic.agents.description import Agent
from labutils.traffic.agents.schema import ScenarioRun
from labutils.traffic.agents.scripted_model import is_child, is_side_request, turn_of, user_message

MCP_SERVER, NEW_SKILL, NEW_INSTRUCTION = "labmcp", "count-shelves", "Give every count in dozens."
CHILD_FILE = "e"
BIG_FILES = [f"big{number}" for number in range(12)]


@dataclass(frozen=True)
class Sitting:
    """One life of the agent's process. A turn lists the files to read, or calls that the description names."""

    turns: Sequence[Sequence[str]]
    switches: Sequence[str] = ()


@dataclass(frozen=True)
class Seen:
    agent: Agent
    turns: list[list[Json]]  # the conversation's own requests, by user turn
    children: list[Json]
    today: datetime


@dataclass(frozen=True)
class Scenario:
    sittings: Sequence[Sitting]
    reached: Callable[[Seen], bool] = lambda seen: True
    missed: str = "The change did not reach the prompt."
    needs: str = ""  # a switch that not every description has

    @property
    def turns(self) -> list[Sequence[str]]:
        return [turn for sitting in self.sittings for turn in sitting.turns]


def local_time() -> datetime:
    """Return the time in a zone where midnight is at least an hour away, and for which a zone a day ahead exists."""
    now = datetime.now(UTC)
    return now.astimezone(timezone(timedelta(hours=-11 if now.hour == 11 else -12)))


def _prompt(requests: Sequence[Json]) -> str:
    return json.dumps([[request["messages"], request["tools"]] for request in requests])


def _appears(seen: Seen, marker: str) -> bool:
    return marker not in _prompt(seen.turns[0]) and marker in _prompt(seen.turns[-1])


def _new_date(seen: Seen) -> bool:
    return any(_appears(seen, f"{seen.today + timedelta(days=1):{form}}") for form in ("%Y-%m-%d", "%b %d %Y"))


def _new_effort(seen: Seen) -> bool:
    return [turn[-1].get("reasoning_effort") for turn in seen.turns] == ["high", "low"]


def _planned_then_built(seen: Seen) -> bool:
    planning, building = _prompt(seen.turns[1][-1:]), _prompt(seen.turns[2][-1:])
    plan, build = seen.agent.plan_sign, seen.agent.build_sign
    return plan in planning and (build in building and build not in planning if build else plan not in building)


def _shrank(seen: Seen) -> bool:
    sizes = [len(_prompt([request])) for turn in seen.turns for request in turn]
    return any(after < before for before, after in pairwise(sizes))


def _after_restart(*switches: str) -> list[Sitting]:
    return [Sitting([["a", "b"]]), Sitting([["c"]], switches)]


_REREAD = [["a", "b"], ["a", "c"], ["d"]]
SCENARIOS = {
    "plain": Scenario([Sitting([["a", "b"], ["c"], ["d"]])]),
    "resume": Scenario(_after_restart()),
    "subagent": Scenario(
        [Sitting([["a", "delegate", "b"], ["c"]], ["subagent"])],
        lambda seen: first_line(CHILD_FILE) in _prompt(seen.children),
        "No sub-agent read its file.",
    ),
    "plan": Scenario([Sitting([["a"], ["b"]], ["plan"]), Sitting([["c"], ["d"]], ["build"])], _planned_then_built),
    "reread": Scenario([Sitting(_REREAD)]),
    "reread_settings": Scenario([Sitting(_REREAD, ["keep_reads"])], needs="keep_reads"),
    "effort": Scenario(_after_restart("low_effort"), _new_effort),
    "mcp": Scenario(_after_restart("mcp"), lambda seen: _appears(seen, MCP_SERVER)),
    "skill": Scenario(_after_restart("skill"), lambda seen: _appears(seen, NEW_SKILL)),
    "date": Scenario(_after_restart("tomorrow"), _new_date),
    "instructions": Scenario(_after_restart("instructions"), lambda seen: _appears(seen, NEW_INSTRUCTION)),
    "compaction": Scenario(
        [Sitting([*(BIG_FILES[start : start + 3] for start in range(0, 12, 3)), []], ["small_window"])],
        _shrank,
        "The prompt never shrank.",
    ),
}
# The model itself asks to leave plan mode where the user cannot do so from the command line.
_PLAN_LEFT_BY_MODEL = Scenario([Sitting([["a"], ["b"], ["leave_plan", "c"], ["d"]], ["plan"])], _planned_then_built)


def scenario_for(name: str, agent: Agent) -> Scenario:
    return _PLAN_LEFT_BY_MODEL if name == "plan" and "leave_plan" in agent.calls else SCENARIOS[name]


def first_line(file: str) -> str:
    return f"List {file}, shelf 000"


def file_text(file: str) -> str:
    """Return a file of the toy project: about 1,100 tokens, or 3,700 for a big one."""
    lines = range(200 if file in BIG_FILES else 60)
    return "".join(
        f"List {file}, shelf {n:03}: {n * 7 % 90 + 10} boxes were counted, and none was found damaged.\n" for n in lines
    )


def check_recording(name: str, agent: Agent, requests: list[Json], today: datetime) -> ScenarioRun:
    """Return whether a recording holds what the scenario set out to do. A pure append proves nothing without that."""
    scenario = scenario_for(name, agent)
    seen = Seen(agent, [[] for _ in scenario.turns], [], today)
    starts: list[int] = []
    for line, request in enumerate(requests):
        if turn_of(request) > len(starts):
            starts.append(line)
        if starts and not is_side_request(request, agent.summary_sign):
            (seen.children if is_child(request) else seen.turns[len(starts) - 1]).append(request)
    if not all(seen.turns):
        return ScenarioRun("failed", f"Only {sum(map(bool, seen.turns))} of {len(seen.turns)} turns were sent.", starts)
    sent = json.dumps(requests)
    if unread := [
        step for turn in scenario.turns for step in turn if step not in agent.calls and first_line(step) not in sent
    ]:
        return ScenarioRun("failed", f"It did not read {unread[0]}.txt.", starts)
    if name != "compaction" and not all(user_message(1) in _prompt(turn) for turn in seen.turns):
        return ScenarioRun("failed", "It began a new conversation instead of continuing.", starts)
    if name == "date" and not re.search(rf"\b({today:%Y}|{today + timedelta(days=1):%Y})\b", _prompt(seen.turns[-1])):
        return ScenarioRun("not_applicable", "It sends no date.", starts)
    return (
        ScenarioRun("ran", "", starts)
        if scenario.reached(seen)
        else ScenarioRun("not_reached", scenario.missed, starts)
    )
