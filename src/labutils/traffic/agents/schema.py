"""What a run of an agent leaves beside its recordings."""

from pathlib import Path
from typing import Literal

import msgspec

from labutils.common import paths
from labutils.common.files import read_versioned

__all__ = ["read_agents"]

FORMAT = 1
AGENT_FILE = "agent.json"

State = Literal["ran", "not_reached", "not_applicable", "failed"]
ServerKind = Literal["ollama", "llama-server"]


class ScenarioRun(msgspec.Struct):
    state: State
    note: str = ""
    turns: list[int] = []  # for each user turn, the line of the recording (from 0) at which it began


class Accounting(msgspec.Struct):
    """What an agent's own log and display make of a real server's replies."""

    server: str
    kind: ServerKind
    requests: int  # those of the conversation: no title
    server_reported_count: bool
    follow_up_input_tokens: int  # all the input of every request but the first, cached or not
    follow_up_cached_tokens: int  # the part of it booked as cached
    footer: str | None  # the display's cache text: "" if it has none, None if unknown
    footer_source: str


class AgentRun(msgspec.Struct, kw_only=True):
    format: int = FORMAT
    name: str
    title: str
    version: str
    date: str
    settings: str = ""
    error: str = ""
    scenarios: dict[str, ScenarioRun] = {}
    accounting: list[Accounting] = []


def read_agents(folder: str | Path) -> list[AgentRun]:
    """Return the results of each agent under a folder of recordings. A copy of an agent's folder is ignored."""
    agents = []
    for file in sorted(paths.resolve(folder).glob(f"[!.]*/{AGENT_FILE}")):
        agent = read_versioned(file, AgentRun, FORMAT)
        if agent.name == file.parent.name:
            agents.append(agent)
        else:
            print(f"{file.parent.name} is a copy of the recordings of {agent.name}, and is ignored.")
    return agents
