"""The server and models that a measurement runs on, from finding them to cleaning up."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from labutils import machine, memory, models
from labutils.allowance import Allowance
from labutils.clients import Client, Endpoint, ModelInfo, Ollama, OpenAI, connect
from labutils.consent import agreed
from labutils.errors import LabError, ServerGone
from labutils.privacy import scrub
from labutils.schema import Location, Role
from labutils.server import private_ollama

DEFAULT_HOST = "127.0.0.1:11434"
STORED_PROMPTS_MIB = "LLAMA_ARG_CACHE_RAM"


@dataclass(frozen=True)
class Access:
    """How to reach the server and the user's own data, and what the user has agreed to. Never stored."""

    host: str | None = None
    api_key_env: str | None = None
    headers: Sequence[str] = field(default=(), repr=False)
    download: bool = False
    yes: bool = False
    also: Sequence[str] = ()  # further endpoints, each as URL[,model=NAME][,key-env=NAME][,flag=on|off]
    traces: Path | None = None
    logs: Sequence[Path] = ()

    @contextmanager
    def confirm_cost(self, tokens: int) -> Iterator[Allowance]:
        """Ask before using a paid endpoint, and yield the limit that every request is then held to."""
        print(f"This endpoint may charge for tokens. At most {tokens:,} prompt tokens will be sent.")
        if not (self.yes or agreed("Send them?")):
            raise LabError("No prompt was sent. Add --yes to go ahead, or ask for less.")
        with tempfile.NamedTemporaryFile() as ledger:
            yield Allowance(tokens, ledger.name)


@dataclass
class Session:
    client: Client
    location: Location
    names: dict[Role, str] = field(default_factory=dict)  # what the server calls each chosen model
    settings: dict[str, str] = field(default_factory=dict)  # those that we gave a private server

    def choose(self, role: Role, named: str | None, download: bool = False, tokens: int = 2_000) -> ModelInfo:
        """The named model or an error. With none named: the default, or a stand-in that has room for `tokens`."""
        client = self.client
        if isinstance(client, OpenAI):
            served = client.served_models()
            name = named or self.names.get("main") or (served[0] if len(served) == 1 else None)
            if not name or not (info := client.model_info(name)):
                problem = f"The server does not serve {name}." if name else "Name a model with --model."
                raise LabError(f"{problem} It has: {', '.join(served[:12]) or 'none'}.")
        else:
            assert isinstance(client, Ollama)
            info = models.choose(client, role, named, download, self.room(), tokens)
        self.names[role] = info.name
        if info.builtin:
            info.name = models.BUILTIN
        info.name = self.scrub(info.name)
        return info

    def keep_only(self, role: Role) -> None:
        """Unload the other role's model: memory was worked out for one at a time."""
        for name in set(self.names.values()) - {self.names[role]}:
            self.client.unload(name)

    def scrub(self, text: str) -> str:
        return scrub(text, self.client.http.endpoint.hostname)

    def is_local(self, model: ModelInfo) -> bool:
        return self.location != "remote" and not model.cloud

    def is_paid(self, model: ModelInfo) -> bool:
        """Anything that may bill: a key, a cloud model, or HTTPS to another machine."""
        endpoint = self.client.http.endpoint
        hosted = endpoint.url.startswith("https://") and not endpoint.is_loopback
        return model.cloud or hosted or endpoint.has_credential

    def room(self, model: ModelInfo | None = None) -> memory.Room | None:
        """Return the memory that a model may take. None where we do not load it on this machine."""
        if not isinstance(self.client, Ollama) or self.location == "remote" or (model and model.cloud):
            return None
        limit = self.settings.get(STORED_PROMPTS_MIB)
        stored_limit = int(limit) * 2**20 if limit else memory.STORED_PROMPTS_LIMIT
        return memory.Room.here(self.client.loaded_bytes(), stored_limit)


@contextmanager
def open_session(access: Access, saves_memory: bool = False) -> Iterator[Session]:
    """`saves_memory` lets a private server differ from the defaults, which are what an agent would get."""
    host = access.host or os.environ.get("OLLAMA_HOST", "").strip(" \"'")
    if not host and (access.api_key_env or access.headers):
        raise LabError("--api-key-env and --header need --host, so that they go only where you mean them to.")
    with ExitStack() as stack:
        stack.enter_context(machine.awake())
        endpoint = Endpoint.named(host or DEFAULT_HOST, access.api_key_env, access.headers)
        try:
            session = Session(connect(endpoint), "local" if endpoint.is_loopback else "remote")
        except ServerGone:
            if host:
                raise
            settings = _settings_that_save_memory() if saves_memory else {}
            session = Session(connect(stack.enter_context(private_ollama(settings))), "private", settings=settings)
        if isinstance(session.client, Ollama):
            _tidy(session.client)
            stack.callback(_tidy, session.client)
        yield session


def _tidy(client: Ollama) -> None:
    with suppress(LabError):  # if the server is gone, the next start removes them
        client.remove_created()


def _settings_that_save_memory() -> dict[str, str]:
    """Neither changes a time that we measure. A value that the user has set is left alone."""
    stored_limit = min(memory.STORED_PROMPTS_LIMIT, machine.physical_memory() // 8)
    settings = {"OLLAMA_MAX_LOADED_MODELS": "1", STORED_PROMPTS_MIB: str(stored_limit // 2**20)}
    return {name: value for name, value in settings.items() if name not in os.environ}
