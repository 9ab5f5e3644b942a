"""All that is particular to one agent, read from its TOML file. docs/agents.md explains the keys."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from string import Template
from typing import Any

import msgspec

from labutils.common.errors import LabError

DESCRIPTIONS = Path(__file__).with_name("descriptions")


class Call(msgspec.Struct, forbid_unknown_fields=True):
    tool: str
    arguments: dict[str, Any]


class Launch(msgspec.Struct, forbid_unknown_fields=True):
    args: list[str] = []
    env: dict[str, str] = {}
    files: dict[str, Any] = {}  # by path under the scratch home; anything but text is written as JSON


class ServerMode(msgspec.Struct, forbid_unknown_fields=True):
    """For an agent whose command takes one message: a server keeps one process alive across turns."""

    serve: list[str]
    attach: list[str]
    alone: list[str] = []


class Agent(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    title: str
    version: str
    settings: str
    download_mb: int
    disk_mb: int
    packages: dict[str, str]
    published_before: str = ""
    program: list[str]
    skills: str
    plan_sign: str
    build_sign: str = ""
    summary_sign: str = ""
    accounting: list[str] = []
    live: ServerMode | None = None
    calls: dict[str, list[Call]]
    always: Launch
    when: dict[str, Launch]

    def launch(self, switches: Iterable[str], values: Mapping[str, Any]) -> Launch:
        merged = msgspec.to_builtins(self.always)
        for switch in switches:
            merged = _merge(merged, msgspec.to_builtins(self.when.get(switch, Launch())))
        return Launch(**fill_in(merged, values))


def _merge(base: Any, extra: Any) -> Any:
    if isinstance(base, dict):
        return base | {key: _merge(base.get(key), value) for key, value in extra.items()}
    return base + extra if isinstance(base, list) else extra


def fill_in(template: Any, values: Mapping[str, Any]) -> Any:
    """Replace each `$name`. One that stands alone keeps its type, so it can be a number or a list."""
    if isinstance(template, dict):
        return {fill_in(key, values): fill_in(value, values) for key, value in template.items()}
    if isinstance(template, list):
        return [fill_in(item, values) for item in template]
    if not isinstance(template, str):
        return template
    return values[template[1:]] if re.fullmatch(r"\$\w+", template) else Template(template).substitute(values)


def pick_agents(names: Sequence[str]) -> dict[str, Agent]:
    known = {file.stem: file for file in sorted(DESCRIPTIONS.glob("*.toml"))}
    wanted = " ".join(names).lower().replace(",", " ").split() or list(known)
    if unknown := [name for name in wanted if name not in known]:
        raise LabError(f"There is no agent called {', '.join(unknown)}. Choose from: {', '.join(known)}.")
    return {name: msgspec.toml.decode(known[name].read_bytes(), type=Agent) for name in wanted}
