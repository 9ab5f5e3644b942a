"""Finds or starts the server that a measurement runs on, connects to its models, and cleans up afterwards."""

import argparse
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, fields

from labutils.clients.address import Address
from labutils.clients.base import Client
from labutils.clients.detect import client_for
from labutils.clients.ollama import Ollama
from labutils.common import privacy
from labutils.common.errors import LabError, ServerGone
from labutils.runs.records import Location, Role
from labutils.servers import machine, memory, models
from labutils.servers.connection import Connection
from labutils.servers.private_server import private_ollama

DEFAULT_HOST = "127.0.0.1:11434"
STORED_PROMPTS_MIB = "LLAMA_ARG_CACHE_RAM"


@dataclass(frozen=True)
class ServerOptions:
    """The options that all commands with a server share. They are never stored."""

    host: str | None = None
    model: str | None = None
    api_key_env: str | None = None
    headers: Sequence[str] = field(default=(), repr=False)
    download: bool = False
    yes: bool = False

    @classmethod
    def parsed_from(cls, options: argparse.Namespace) -> "ServerOptions":
        return cls(**{each.name: getattr(options, each.name) for each in fields(cls)})


@dataclass
class Server:
    client: Client
    location: Location
    settings: dict[str, str] = field(default_factory=dict)  # those that we gave a private server
    is_for_tuning: bool = False  # it only calibrates, and each trial has a server with settings of its own
    _names: dict[Role, str] = field(default_factory=dict)  # what the server calls each model that we connected to

    def connect(
        self, named: str | None, role: Role = "main", download: bool = False, tokens: int = 2_000
    ) -> Connection:
        """Connect to the named model. With none named, take the default, or a stand-in that has room for `tokens`."""
        if isinstance(self.client, Ollama):
            model = models.choose_on_ollama(self.client, role, named, download, self.room(), tokens)
        else:
            model = models.choose_served(self.client, named or self._names.get("main"))
        name = self._names[role] = model.name
        model.name = models.builtin_name(model.builtin_form) if model.builtin else self.scrub(name)
        connection = Connection(
            address=self.client.http.address,
            server=self.client.server,
            location=self.location,
            name=name,
            model=model,
            owner=os.getpid(),
            room=None if model.cloud else self.room(),
        )
        connection.client = self.client
        return connection

    def keep_only(self, role: Role) -> None:
        """Unload the other role's model: memory was worked out for one at a time."""
        for name in set(self._names.values()) - {self._names[role]}:
            self.client.unload(name)

    def room(self) -> memory.Room | None:
        """Return the memory that a model may take, or None where we do not load it on this machine."""
        if not isinstance(self.client, Ollama) or self.location == "remote":
            return None
        limit = self.settings.get(STORED_PROMPTS_MIB)
        stored_limit = int(limit) * 2**20 if limit else memory.STORED_PROMPTS_LIMIT
        return memory.Room.here(self.client.loaded_bytes(), stored_limit)

    def scrub(self, text: str) -> str:
        return privacy.scrub(text, self.client.http.address.hostname)

    def real_name(self, stored: str, digest: str = "") -> str:
        """Return the server's name for a model whose name a run stores with its private parts taken out."""
        pattern = re.escape(stored)
        for mark in (privacy.HIDDEN_NAME, privacy.HIDDEN_FOLDERS):
            pattern = pattern.replace(re.escape(mark), ".+")
        if pattern == re.escape(stored):
            return stored
        for name in self.client.model_names():
            if not re.fullmatch(f"{pattern}(:latest)?", name, re.IGNORECASE):
                continue
            model = self.client.model_info(name)
            if model and (model.digest == digest if digest else self.scrub(name).lower().startswith(stored.lower())):
                return name
        return stored


@contextmanager
def open_server(options: ServerOptions, saves_memory: bool = False, shared: bool = False) -> Iterator[Server]:
    """Yield the server that the options name, a running Ollama, or a private one that ends with this block.

    `saves_memory` lets a private server differ from the defaults, which are what an agent would get. A `shared`
    private one also serves our other programs, and ends with the last of them.
    """
    host = options.host or os.environ.get("OLLAMA_HOST", "").strip(" \"'")
    if not host and (options.api_key_env or options.headers):
        raise LabError("--api-key-env and --header need --host, so that they go only where you mean them to.")
    with ExitStack() as stack:
        stack.enter_context(machine.awake())
        address = Address.parse(host or DEFAULT_HOST, options.api_key_env, options.headers)
        try:
            server = Server(client_for(address), "local" if address.is_loopback else "remote")
        except ServerGone:
            if host:
                raise
            settings = _settings_that_save_memory() if saves_memory else {}
            address = stack.enter_context(private_ollama(settings, shared))
            server = Server(client_for(address), "private", settings)
        yield stack.enter_context(cleaned_up(server))


@contextmanager
def cleaned_up(server: Server) -> Iterator[Server]:
    """Remove the models that we create in this block, and any that a killed run left."""
    if not isinstance(server.client, Ollama):
        yield server
        return
    _remove_our_models(server.client)
    try:
        yield server
    finally:
        _remove_our_models(server.client)


@contextmanager
def open_connection(
    options: ServerOptions, usual_model: Callable[[Client], str | None] = lambda client: None
) -> Iterator[Connection]:
    """Yield a connection to the named model or, with none named, to the one that `usual_model` picks."""
    with open_server(options) as server:
        yield server.connect(options.model or usual_model(server.client), download=options.download)


def _remove_our_models(client: Ollama) -> None:
    with suppress(LabError):  # if the server is gone, the next start removes them
        client.remove_created()


def _settings_that_save_memory() -> dict[str, str]:
    """Return settings for a private Ollama that change no time we measure. The user's own values are left alone."""
    stored_limit = min(memory.STORED_PROMPTS_LIMIT, machine.physical_memory() // 8)
    settings = {"OLLAMA_MAX_LOADED_MODELS": "1", STORED_PROMPTS_MIB: str(stored_limit // 2**20)}
    return {name: value for name, value in settings.items() if name not in os.environ}
