"""What a run of an agent leaves beside its recordings."""

from pathlib import Path
from typing import Literal

import msgspec

from labutils import store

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


def read_agents(out: Path) -> list[AgentRun]:
    return [store.read_versioned(file, AgentRun, FORMAT) for file in sorted(out.glob(f"[!.]*/{AGENT_FILE}"))]
