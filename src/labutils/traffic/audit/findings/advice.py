"""Picks from advice.toml what suits a cause, the server and the agent."""

import re
from functools import cache, lru_cache
from pathlib import Path

import msgspec

from labutils.traffic.record.request_formats import Part


class _Fix(msgspec.Struct, forbid_unknown_fields=True):
    causes: list[str]
    text: str
    tried: str


class _Agent(msgspec.Struct, forbid_unknown_fields=True):
    user_agent: str
    system: str | None = None
    fixes: list[_Fix] = []


class _Advice(msgspec.Struct, forbid_unknown_fields=True):
    general: dict[str, str]
    servers: dict[str, dict[str, str]]
    agents: dict[str, _Agent]


@cache
def _advice() -> _Advice:
    return msgspec.toml.decode(Path(__file__).with_suffix(".toml").read_bytes(), type=_Advice)


@lru_cache(maxsize=256)
def agent_of(user_agent: str, system: tuple[Part, ...]) -> str | None:
    for name, agent in _advice().agents.items():
        if re.search(agent.user_agent, user_agent, re.IGNORECASE):
            return name
        if agent.system and system and re.match(agent.system, system[0].text):
            return name
    return None


@cache
def fix_for(cause: str, detail: str | None, server: str, agent: str | None) -> str:
    advice, keys = _advice(), [f"{cause}.{detail}", cause]
    for fix in advice.agents[agent].fixes if agent else ():
        if set(keys) & set(fix.causes):
            return f"{fix.text} (Tried on {agent} {fix.tried}.)"
    tables = [advice.servers.get(server, {}), advice.general]
    return next(table[key] for key in keys for table in tables if key in table).replace("{detail}", detail or "")
