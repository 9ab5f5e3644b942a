"""The server and models that a measurement runs on, from finding them to cleaning up."""

import hashlib
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import psutil

from labutils import machine
from labutils.clients import Client, Endpoint, ModelInfo, Ollama, OpenAI, connect
from labutils.errors import LabError, ServerGone
from labutils.privacy import scrub
from labutils.schema import Location, Role
from labutils.server import private_ollama

DEFAULT_HOST = "127.0.0.1:11434"
BUILTIN = "builtin"
DEFAULT_MODELS: dict[Role, tuple[str, str]] = {
    "main": ("qwen3:4b", "2.5 GB"),
    "depth": ("llama3.2:1b", "1.3 GB"),
}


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

    def confirm_cost(self, tokens: int, unknown: Sequence[str] = ()) -> None:
        extra = f", plus whatever {', '.join(unknown)} sends" if unknown else ""
        print(f"This endpoint may charge for tokens. Up to about {tokens:,} prompt tokens will be sent{extra}.")
        if not (self.yes or agreed("Send them?")):
            raise LabError("No prompt was sent. Add --yes to go ahead, or ask for less.")


def agreed(question: str) -> bool:
    """False where there is nobody to ask."""
    if not (sys.stdin and sys.stdin.isatty()):
        return False
    try:
        return input(f"{question} [y/N] ").strip().lower() in ("y", "yes")
    except EOFError:
        return False


@dataclass
class Session:
    client: Client
    location: Location
    names: dict[Role, str] = field(default_factory=dict)  # what the server calls each chosen model

    def choose(self, role: Role, named: str | None, download: bool = False) -> ModelInfo:
        """The named model or an error. With none named: the default, or the built-in one in its place."""
        client = self.client
        if isinstance(client, OpenAI):
            served = client.served_models()
            name = named or self.names.get("main") or (served[0] if len(served) == 1 else None)
            if not name or not (info := client.model_info(name)):
                problem = f"The server does not serve {name}." if name else "Name a model with --model."
                raise LabError(f"{problem} It has: {', '.join(served[:12]) or 'none'}.")
        else:
            assert isinstance(client, Ollama)
            info = _ollama_model(client, role, named, download)
        self.names[role] = info.name
        if info.builtin:
            info.name = BUILTIN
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

    def spare_memory(self, role: Role, model: ModelInfo) -> int | None:
        """Bytes that loading the model may take. None where we do not load it on this machine."""
        if not (isinstance(self.client, Ollama) and self.is_local(model)):
            return None
        return psutil.virtual_memory().available + self.client.loaded_bytes(self.names[role])


@contextmanager
def open_session(access: Access) -> Iterator[Session]:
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
            session = Session(connect(stack.enter_context(private_ollama())), "private")
        if isinstance(session.client, Ollama):
            _tidy(session.client)
            stack.callback(_tidy, session.client)
        yield session


def _tidy(client: Ollama) -> None:
    with suppress(LabError):  # if the server is gone, the next start removes them
        client.remove_created()


def _ollama_model(client: Ollama, role: Role, named: str | None, download: bool) -> ModelInfo:
    if named and named.lower() == BUILTIN:
        return _builtin(client)
    default, size = DEFAULT_MODELS[role]
    name = named or default
    if info := client.model_info(name):
        return info
    if download or (not named and agreed(f"{name} is not installed. Download it ({size})?")):
        _pull(client, name)
        return _ollama_model(client, role, name, download=False)
    if named:
        raise LabError(f"The server does not have {name}. Check the name, or add --download to fetch it.")
    return msgspec.structs.replace(_builtin(client), instead_of=default)


def _builtin(client: Ollama) -> ModelInfo:
    from labutils import builtin_model

    with tempfile.TemporaryDirectory() as folder:
        gguf = builtin_model.write(Path(folder, "model.gguf")).read_bytes()
    name = client.create(BUILTIN, {"template": builtin_model.GO_TEMPLATE}, gguf)
    if not (info := client.model_info(name)):
        raise LabError("Ollama did not take the built-in model. Upgrade it, or name a model with --model.")
    # Ollama's own digest also covers the path of its store, so it differs between machines.
    digest = hashlib.sha256(gguf + builtin_model.GO_TEMPLATE.encode()).hexdigest()
    return msgspec.structs.replace(info, builtin=True, digest=digest)


def _pull(client: Ollama, name: str) -> None:
    from tqdm import tqdm

    layers = {}
    try:
        with tqdm(desc=f"Downloading {name}", unit="B", unit_scale=True, leave=False) as bar:
            for update in client.pull(name):
                if update.get("total"):
                    layers[update["digest"]] = (update.get("completed", 0), update["total"])
                    done, bar.total = map(sum, zip(*layers.values(), strict=True))
                    bar.update(done - bar.n)
    except LabError as error:
        raise LabError(f"Could not download {name}; --model builtin needs no download. {error}") from None
