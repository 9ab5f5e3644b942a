"""Reads the settings of a server on this machine from its process. Its API shows few of them, or none."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from urllib.parse import urlsplit

import psutil

from labutils.clients.base import Client
from labutils.common.processes import PSUTIL_ERRORS

Settings = dict[str, str]  # variables for Ollama, and flags for llama-server; a switch has an empty value

_VARIABLE = re.compile(r"(OLLAMA|LLAMA_ARG|GGML)_\w+")
# Whatever could name a person, a place or a secret, or says only where the server and its model are.
_PRIVATE = re.compile(
    r"host|port|key|token$|origin|remote|proxy|path|dir|file|url|repo|alias|tags|model$|ollama_models|prune|^-+(m|a|hf\w*|mu)$",
    re.IGNORECASE,
)
PLAIN_VALUE = re.compile(r"[\w.:+-]{0,16}", re.ASCII)
_LONG_FLAGS = {
    "-np": "--parallel",
    "-c": "--ctx-size",
    "-cram": "--cache-ram",
    "-fa": "--flash-attn",
    "-ctk": "--cache-type-k",
    "-ctv": "--cache-type-v",
    "-b": "--batch-size",
    "-ub": "--ubatch-size",
}


def is_private(name: str) -> bool:
    return bool(_PRIVATE.search(name))


def long_flag(flag: str) -> str:
    return _LONG_FLAGS.get(flag, flag)


def server_process(client: Client) -> psutil.Process | None:
    """Return the server's own process. Another user's, as with a system service, cannot be looked into."""
    address = client.http.address
    program = {"ollama": "ollama", "llama-server": "llama-server"}.get(client.server.kind.removesuffix("-v1"))
    if not (program and address.is_loopback):
        return None
    with suppress(*PSUTIL_ERRORS):
        for process in psutil.process_iter():
            with suppress(*PSUTIL_ERRORS):
                sockets = process.net_connections("tcp") if process.name().startswith(program) else []
                ports = [each.laddr.port for each in sockets if each.status == psutil.CONN_LISTEN]
                if urlsplit(address.url).port in ports:
                    return process
    return None


def process_settings(client: Client) -> Settings | None:
    """Return the settings that the server was started with, or None if they cannot be seen."""
    process = server_process(client)
    with suppress(*PSUTIL_ERRORS):
        if process:
            return settings_in(process.environ()) | _flags(process.cmdline()[1:])
    return None


def settings_in(environment: Mapping[str, str]) -> Settings:
    return _storable(
        {name: value for name, value in sorted(environment.items()) if _VARIABLE.fullmatch(name) and value}
    )


def _flags(arguments: Sequence[str]) -> Settings:
    flags, name = {}, ""
    for argument in arguments:
        if re.match(r"--?[a-z]", argument):
            name = long_flag(argument)
            flags[name] = ""
        elif name:
            flags[name] = argument
    return _storable(flags)


def _storable(settings: Settings) -> Settings:
    return {name: value for name, value in settings.items() if not is_private(name) and PLAIN_VALUE.fullmatch(value)}


def memory_bytes(client: Client) -> int | None:
    """Return the memory that the server and its child processes hold."""
    process = server_process(client)
    with suppress(*PSUTIL_ERRORS):
        if process:
            return sum(each.memory_info().rss for each in [process, *process.children(recursive=True)])
    return None
