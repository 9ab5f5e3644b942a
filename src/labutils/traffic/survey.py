"""The real agents' recordings as small tables, which hold counts and causes and no prompt text."""

from pathlib import Path

import msgspec
import pandas as pd

from labutils.claims import published
from labutils.stats import written
from labutils.traffic.agents.schema import read_agents
from labutils.traffic.audit import audit

_SIZES = ["prompt_tokens", "cached_expected", "lost_tokens", "uncached_tokens"]
_NOT_RUN = {"not_applicable": "–", "not_reached": "not sent", "failed": "failed"}


def tables(folder: Path) -> dict[str, pd.DataFrame | None]:
    """One row for each scenario of each agent, each break, and each real server. All None with no recordings."""
    scenarios, breaks, servers = [], [], []
    for agent in read_agents(folder):
        about = {"agent": agent.name, "title": agent.title, "version": agent.version, "date": agent.date}
        servers += [{"agent": agent.name, **msgspec.structs.asdict(booked)} for booked in agent.accounting]
        for name in published().scenarios:
            state = "failed" if agent.error else ran.state if (ran := agent.scenarios.get(name)) else "not_applicable"
            turns = audit([folder / agent.name / f"{name}.jsonl"]).turns if state == "ran" else []
            broken = [turn for turn in turns if turn.cause]
            counts = {"follow_ups": sum(turn.predecessor is not None for turn in turns), "breaks": len(broken)}
            counts["summary_tokens"] = sum(turn.uncached_tokens for turn in turns if turn.summary)
            scenarios.append(about | {"settings": agent.settings, "scenario": name, "state": state} | counts)
            breaks += [
                [agent.name, name, turn.index, turn.cause, *(getattr(turn, size) for size in _SIZES)] for turn in broken
            ]
    if not any(row["state"] == "ran" for row in scenarios):
        return dict.fromkeys(["scenarios", "breaks", "servers"])
    return {
        "scenarios": pd.DataFrame(scenarios),
        "breaks": pd.DataFrame(breaks, columns=["agent", "scenario", "request", "cause", *_SIZES]),
        "servers": pd.DataFrame(servers or {"agent": [], "kind": []}),
    }


def matrix(scenarios: pd.DataFrame, breaks: pd.DataFrame) -> pd.DataFrame:
    """Scenario against agent: tokens lost, marked ≠ where the article found otherwise."""
    lost = breaks.groupby(["agent", "scenario"]).lost_tokens.sum()
    cells: dict[str, dict[str, str]] = {}
    for row in scenarios.itertuples():
        theirs = published().scenarios[row.scenario]
        cell = f"{written(lost[row.agent, row.scenario])} ({row.breaks})" if row.breaks else "ok"
        differs = row.agent in (theirs.holds if row.breaks else theirs.breaks)
        cells.setdefault(theirs.title, {})[row.title] = _NOT_RUN.get(row.state, "≠ " * differs + cell)
    return pd.DataFrame.from_dict(cells, "index").rename_axis("scenario")


def disagreements(scenarios: pd.DataFrame, breaks: pd.DataFrame) -> list[str]:
    found = []
    for row in scenarios[scenarios.state == "ran"].itertuples():
        theirs = published().scenarios[row.scenario]
        causes = breaks.cause[(breaks.agent == row.agent) & (breaks.scenario == row.scenario)].unique()
        if row.agent in (theirs.holds if row.breaks else theirs.breaks):
            did = f"broke the cache ({', '.join(causes)})" if row.breaks else "only appended"
            found.append(f"{row.title} {did} on “{theirs.title}”")
    return found
