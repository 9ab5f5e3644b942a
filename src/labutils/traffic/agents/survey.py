"""The real agents' recordings as small tables, which hold counts and causes and no prompt text."""

import hashlib
from pathlib import Path

import msgspec
import pandas as pd

from labutils.analysis.claims import PublishedScenario, published
from labutils.common import paths
from labutils.stats import format_quantity
from labutils.traffic.agents.schema import AgentRun, State, read_agents
from labutils.traffic.audit.auditor import ASSUMED_LAYOUT, audit
from labutils.traffic.audit.conversations import Request

__all__ = ["ASSUMED_LAYOUT", "TABLE_NAMES", "AgentRecordings", "disagreements", "scenario_matrix"]

TABLE_NAMES = ("scenarios", "breaks", "servers")
_SIZES = ["prompt_tokens", "cached_expected", "lost_tokens", "uncached_tokens"]
_NOT_RUN = {"not_applicable": "–", "not_reached": "not sent", "failed": "failed"}


class AgentRecordings:
    """What `labutils agents` has left in a folder, by default data/recordings."""

    def __init__(self, folder: str | Path | None = None) -> None:
        self._folder = paths.resolve(folder) if folder else paths.recordings()

    def requests(self, agent: str, scenario: str) -> list[Request]:
        (requests,) = audit([self._file(agent, scenario)]).recordings
        return requests

    def tables(self) -> dict[str, pd.DataFrame | None]:
        """Return a table each of scenarios, breaks and real servers. All are None if no scenario has run."""
        scenarios, breaks, servers = [], [], []
        for agent in read_agents(self._folder):
            servers += [{"agent": agent.name, **msgspec.structs.asdict(booked)} for booked in agent.accounting]
            for name in published().scenarios:
                state, file = _state(agent, name), self._file(agent.name, name)
                turns = audit([file]).turns if state == "ran" else []
                broken = [turn for turn in turns if turn.cause]
                scenarios.append(
                    {
                        "agent": agent.name,
                        "title": agent.title,
                        "version": agent.version,
                        "date": agent.date,
                        "settings": agent.settings,
                        "scenario": name,
                        "state": state,
                        "follow_ups": sum(turn.predecessor is not None for turn in turns),
                        "breaks": len(broken),
                        "summary_tokens": sum(turn.uncached_tokens for turn in turns if turn.summary),
                    }
                )
                digest = hashlib.sha256(file.read_bytes()).hexdigest()[:12] if broken else ""
                for turn in broken:
                    sizes = [getattr(turn, size) for size in _SIZES]
                    breaks.append([agent.name, name, digest, turn.index, turn.cause, *sizes])
        if not any(row["state"] == "ran" for row in scenarios):
            return dict.fromkeys(TABLE_NAMES)
        return {
            "scenarios": pd.DataFrame(scenarios),
            "breaks": pd.DataFrame(breaks, columns=["agent", "scenario", "digest", "request", "cause", *_SIZES]),
            "servers": pd.DataFrame(servers or {"agent": [], "kind": []}),
        }

    def _file(self, agent: str, scenario: str) -> Path:
        return self._folder / agent / f"{scenario}.jsonl"


def _state(agent: AgentRun, scenario: str) -> State:
    """Return how a scenario went. An agent's error may be that of a later step, so a recorded result comes first."""
    if scenario in agent.scenarios:
        return agent.scenarios[scenario].state
    return "failed" if agent.error else "not_applicable"


def scenario_matrix(scenarios: pd.DataFrame, breaks: pd.DataFrame) -> pd.DataFrame:
    """Return the tokens lost by scenario and agent, marked ≠ where the article found otherwise."""
    lost = breaks.groupby(["agent", "scenario"]).lost_tokens.sum()
    cells: dict[str, dict[str, str]] = {}
    for row in scenarios.itertuples():
        theirs = published().scenarios[row.scenario]
        cell = f"{format_quantity(lost[row.agent, row.scenario])} ({row.breaks})" if row.breaks else "ok"
        if _differs_from_article(row.agent, theirs, row.breaks > 0):
            cell = f"≠ {cell}"
        cells.setdefault(theirs.title, {})[row.title] = _NOT_RUN.get(row.state, cell)
    return pd.DataFrame.from_dict(cells, "index").rename_axis("scenario")


def disagreements(scenarios: pd.DataFrame, breaks: pd.DataFrame) -> list[str]:
    found = []
    for row in scenarios[scenarios.state == "ran"].itertuples():
        theirs = published().scenarios[row.scenario]
        causes = breaks.cause[(breaks.agent == row.agent) & (breaks.scenario == row.scenario)].unique()
        if _differs_from_article(row.agent, theirs, row.breaks > 0):
            did = f"broke the cache ({', '.join(causes)})" if row.breaks else "only appended"
            found.append(f"{row.title} {did} on “{theirs.title}”")
    return found


def _differs_from_article(agent: str, article: PublishedScenario, broke: bool) -> bool:
    return agent in (article.holds if broke else article.breaks)
