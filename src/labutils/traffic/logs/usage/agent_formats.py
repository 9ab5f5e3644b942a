"""The formats of agents' own logs, as agent_formats.toml describes them, and decoders that skip all else in a line."""

import os
import re
from collections.abc import Callable, Iterable
from functools import cache
from importlib.resources import files
from operator import attrgetter
from pathlib import Path
from typing import Any

import msgspec

ANY = "*"
NOWHERE = "no_such_field"  # the path of something that a format does not have


class Rule(msgspec.Struct, forbid_unknown_fields=True):
    when: dict[str, str | bool]
    prompt: list[str] = []
    cached: str = NOWHERE
    written: str = NOWHERE
    id: list[str] = []
    id_is_local: bool = False
    echo: bool = False
    sets: dict[str, str] = {}
    reason: str = NOWHERE
    event: str = ""
    left_out: str = ""

    @property
    def paths(self) -> list[str]:
        return [self.cached, self.written, self.reason, *self.prompt, *self.id, *self.sets.values(), *self.when]


class Sidechain(msgspec.Struct, forbid_unknown_fields=True):
    flag: str
    agent: str
    id: str
    parent: str


class AgentFormat(msgspec.Struct, forbid_unknown_fields=True):
    homes: list[str]
    signs: list[dict[str, str]] = []
    lines: list[Rule] = []
    sidechain: Sidechain | None = None
    in_folder: str = ""
    like: str = ""


class Formats(msgspec.Struct, forbid_unknown_fields=True):
    reasons: dict[str, str]
    agents: dict[str, AgentFormat]


@cache
def formats() -> Formats:
    found = msgspec.toml.decode((files(__package__) / "agent_formats.toml").read_bytes(), type=Formats)
    for agent in found.agents.values():
        if agent.like:
            agent.signs, agent.lines = found.agents[agent.like].signs, found.agents[agent.like].lines
    return found


def usual_folders() -> list[Path]:
    """Return the folders in which any of the agents keeps logs on this machine."""
    homes = (os.path.expandvars(home) for agent in formats().agents.values() for home in agent.homes)
    folders = (Path(home).expanduser() for home in homes if "$" not in home)
    return list({folder.resolve(): folder for folder in folders if folder.is_dir()}.values())


def agent_of(line: dict[str, Any], path: Path) -> str | None:
    """Return the agent whose log this line shows the file to be."""

    def has(dotted: str, wanted: str) -> bool:
        value: Any = line
        for name in dotted.split("."):
            value = value.get(name) if isinstance(value, dict) else None
        return value is not None if wanted == ANY else value == wanted

    for name, agent in formats().agents.items():
        is_signed = any(all(has(*condition) for condition in sign.items()) for sign in agent.signs)
        if is_signed and re.search(agent.in_folder, path.absolute().as_posix()):
            return name
    return None


@cache
def line_type(agent: str) -> Any:
    """Return a type with just the fields that the agent's rules name. Decoding into it skips all prompt text."""
    described = formats().agents[agent]
    chain = msgspec.structs.astuple(described.sidechain) if described.sidechain else ()
    return _struct([*chain, *(path for rule in described.lines for path in rule.paths)])


def _struct(paths: Iterable[str]) -> Any:
    below: dict[str, list[str]] = {}
    for name, _, rest in (path.partition(".") for path in paths):
        below.setdefault(name, []).extend(filter(None, [rest]))
    # Another kind of line may use the same name for something else.
    anything_else = str | float | bool | list[msgspec.Raw] | None
    fields = []
    for name, inner in below.items():
        shape = _struct(inner) if inner else None
        fields.append((name, shape | anything_else, shape()) if shape else (name, Any, None))
    return msgspec.defstruct("Line", fields, frozen=True, gc=False)


def getter(paths: list[str]) -> Callable[[Any], tuple[Any, ...]]:
    """Return a function that gives a decoded line's values at two or more paths, with None for any that it lacks."""
    all_at_once = attrgetter(*paths)

    def one(line: Any, path: str) -> Any:
        for name in path.split("."):
            line = getattr(line, name, None) if isinstance(line, msgspec.Struct) else None
        return line

    def get(line: Any) -> tuple[Any, ...]:
        try:
            return all_at_once(line)
        except AttributeError:
            return tuple(one(line, path) for path in paths)

    return get
