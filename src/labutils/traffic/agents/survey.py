"""The real agents' recordings as small tables, which hold counts and causes and no prompt text."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
import pandas as pd

from labutils.analysis.claims import PublishedScenario, published
from labutils.common import paths
from labutils.common.errors import LabError
from labutils.measure.notebook.run import Run
from labutils.runs.server_facts import ModelInfo
from labutils.stats import format_quantity
from labutils.traffic.agents.schema import AGENT_FILE, AgentRun, State, read_agents
from labutils.traffic.audit.auditor import audit
from labutils.traffic.audit.conversations import Request

__all__ = ["AgentRecordings", "AgentResults", "load_results"]

_TABLES = ("scenarios", "breaks", "servers")
_SIZES = ["prompt_tokens", "cached_expected", "lost_tokens", "uncached_tokens"]
_NOT_RUN = {"not_applicable": "–", "not_reached": "not sent", "failed": "failed"}


class AgentRecordings:
    """What `labutils agents` has left in a folder, by default data/recordings."""

    def __init__(self, folder: str | Path | None = None) -> None:
        self._folder = paths.resolve(folder) if folder else paths.recordings()

    def exist(self) -> bool:
        return any(self._folder.glob(f"*/{AGENT_FILE}"))

    def requests(self, agent: str, scenario: str) -> list[Request]:
        (steps,) = audit([self._file(agent, scenario)]).steps
        return [step.request for step in steps]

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
            return dict.fromkeys(_TABLES)
        return {
            "scenarios": pd.DataFrame(scenarios),
            "breaks": pd.DataFrame(breaks, columns=["agent", "scenario", "digest", "request", "cause", *_SIZES]),
            "servers": pd.DataFrame(servers or {"agent": [], "kind": []}),
        }

    def _file(self, agent: str, scenario: str) -> Path:
        return self._folder / agent / f"{scenario}.jsonl"


@dataclass
class AgentResults:
    scenarios: pd.DataFrame  # a row for each agent and scenario
    breaks: pd.DataFrame
    servers: pd.DataFrame  # what an agent made of a real server's replies
    borrowed: bool  # from the reference run, so that they earn no verdict

    def has_run(self, agents: Sequence[str] = (), scenarios: Sequence[str] = ()) -> bool:
        """Return whether, in this run, all of these agents ran all of these scenarios. With no agents, any will do."""
        rows = self.ran(agents, scenarios)
        return not self.borrowed and len(rows) >= max(1, len(agents) * len(scenarios))

    def ran(self, agents: Sequence[str] = (), scenarios: Sequence[str] = ()) -> pd.DataFrame:
        """Return the rows of the scenarios that ran, for these agents and scenarios or for all."""
        rows = self.scenarios[self.scenarios.state == "ran"]
        return rows[rows.agent.isin(agents or rows.agent) & rows.scenario.isin(scenarios or rows.scenario)]

    def breaks_of(self, agent: str, scenario: str, cause: str | None = None) -> pd.DataFrame:
        rows = self.breaks[(self.breaks.agent == agent) & (self.breaks.scenario == scenario)]
        return rows[rows.cause == cause] if cause else rows

    def on_real_servers(self, agent: str) -> pd.DataFrame:
        """Return the agent's rows by kind of server, or none unless this run has it on both."""
        rows = self.servers[self.servers.agent == agent].set_index("kind")
        return rows if not self.borrowed and set(rows.index) >= {"ollama", "llama-server"} else rows.iloc[:0]

    def breaks_to_replay(self, count: int, longest: int, model: ModelInfo) -> pd.DataFrame:
        """Return the shortest break of each of the commonest causes, among those that fit into `longest` tokens."""
        if self.borrowed or "digest" not in self.breaks:
            return self.breaks.iloc[:0]
        density = 3 if model.builtin else 1.3  # this model's tokens for each estimated one, at most
        before = self.breaks.cached_expected + self.breaks.lost_tokens
        fitting = self.breaks[density * before.clip(lower=self.breaks.prompt_tokens) < longest]
        if model.builtin:  # where its template puts the effort is our own choice
            fitting = fitting[fitting.cause != "effort"]
        fitting = fitting.sort_values("prompt_tokens")
        commonest = fitting.cause.value_counts().index[:count]
        return fitting.drop_duplicates("cause").set_index("cause").loc[commonest].reset_index()

    def matrix(self) -> pd.DataFrame:
        """Return the tokens lost by scenario and agent, with a star where the article found otherwise."""
        cells: dict[str, dict[str, str]] = {}
        for row in self.scenarios.itertuples():
            theirs = published().scenarios[row.scenario]
            lost = self.breaks_of(row.agent, row.scenario).lost_tokens.sum()
            cell = f"{format_quantity(lost)} ({row.breaks})" if row.breaks else "ok"
            if _differs_from_article(row.agent, theirs, row.breaks > 0):
                cell = f"{cell} *"
            cells.setdefault(theirs.title, {})[row.title] = _NOT_RUN.get(row.state, cell)
        return pd.DataFrame.from_dict(cells, "index").rename_axis("scenario")

    def differences(self) -> list[str]:
        """Return a clause for each agent that did something other than the article found."""
        titles: dict[tuple[str, bool], list[str]] = {}
        for row in self.ran().itertuples():
            theirs = published().scenarios[row.scenario]
            if _differs_from_article(row.agent, theirs, row.breaks > 0):
                titles.setdefault((row.title, row.breaks > 0), []).append(f"“{theirs.title}”")
        return [
            f"{agent} {'broke the cache' if broke else 'only appended'} in {', '.join(scenarios)}"
            for (agent, broke), scenarios in titles.items()
        ]


def load_results(run: Run, recorded: AgentRecordings | None) -> AgentResults:
    """Audit the recordings, and keep their tables in the run. With none, take the run's or the reference's."""
    fresh = recorded.tables() if recorded else dict.fromkeys(_TABLES)
    kept = [run.derived(f"agent-{name}", fresh[name]) for name in _TABLES]
    if any(table is None for table, _ in kept):
        raise LabError("There are no recordings of agents, and the reference run has none either. Run `make agents`.")
    (scenarios, borrowed), (breaks, _), (servers, _) = kept
    return AgentResults(scenarios, breaks, servers, borrowed)


def _state(agent: AgentRun, scenario: str) -> State:
    """Return how a scenario went. An agent's error may be that of a later step, so a recorded result comes first."""
    if scenario in agent.scenarios:
        return agent.scenarios[scenario].state
    return "failed" if agent.error else "not_applicable"


def _differs_from_article(agent: str, article: PublishedScenario, broke: bool) -> bool:
    return agent in (article.holds if broke else article.breaks)
