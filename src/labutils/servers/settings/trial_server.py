"""A private server with given settings, which lasts for one trial."""

import math
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TypeVar
from unittest import mock

from labutils import prompts
from labutils.clients.detect import client_for
from labutils.clients.http import OnToken
from labutils.clients.ollama import Ollama
from labutils.clients.usage import Json
from labutils.common.errors import LabError
from labutils.runs.conditions import SWAP_LIMIT_BYTES
from labutils.runs.server_facts import ModelInfo, Reply
from labutils.servers import machine, memory
from labutils.servers.connection import Connection
from labutils.servers.models import builtin_form
from labutils.servers.private_server import private_ollama, running_llama_server
from labutils.servers.server import Server, cleaned_up
from labutils.servers.settings import shown
from labutils.servers.settings.candidates import BATCH, CONTEXT, is_quantised, slots_of
from labutils.servers.settings.shown import Settings

T = TypeVar("T")


class UnknownSetting(LabError):
    """Ollama would ignore it, and so pass for a candidate that makes no difference."""


@contextmanager
def server_with(kind: str, model: str | None, settings: Settings) -> Iterator[Server]:
    """Start one. `model` is a name for Ollama, and for llama-server a GGUF file or a form of the built-in model."""
    variables = {name: value for name, value in settings.items() if name.isupper()}
    form = builtin_form(model)
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        log = scratch / "server.log"
        # Only `settings` count, so the same candidate means the same in any shell.
        own = {name: value for name, value in os.environ.items() if name not in shown.settings_in(os.environ)}
        with mock.patch.dict(os.environ, own | (variables if kind == "llama-server" else {}), clear=True):
            if kind == "ollama":
                # With a store of its own, even a kill leaves no model of ours in the user's.
                store = {"OLLAMA_MODELS": str(scratch)} if form else {}
                address = stack.enter_context(private_ollama(variables | store, log=log))
            else:
                flags = [word for pair in settings.items() if pair[0] not in variables for word in pair if word]
                address = stack.enter_context(running_llama_server(_gguf(model, form, scratch), flags, log))
        if kind == "ollama":
            _require_known(variables, log.read_text(errors="replace"))
        yield stack.enter_context(cleaned_up(Server(client_for(address), "private", is_for_tuning=True)))


def _gguf(model: str | None, form: str | None, scratch: Path) -> Path:
    if form:
        from labutils.servers import builtin_model  # it imports gguf, which is slow

        return builtin_model.write(scratch / "builtin.gguf", form)
    if not (model and Path(model).is_file()):
        raise LabError("For llama-server, name the model's GGUF file with --model, or use --model builtin.")
    return Path(model)


def _require_known(variables: Settings, log: str) -> None:
    """Ollama's first log line lists every variable that it reads."""
    unknown = [name for name in variables if name.startswith("OLLAMA_") and f"{name}:" not in log]
    if unknown and "server config" in log:
        raise UnknownSetting(f"This version of Ollama has no setting {unknown[0]}.")


def expected_bytes(model: ModelInfo, settings: Settings, kind: str, longest: int) -> int:
    """Return the least memory that the weights and the slots take, as far as we know the model's sizes."""
    context = settings.get(CONTEXT[kind], "")
    tokens = (int(context) if context.isdecimal() else longest) * (slots_of(settings) if kind == "ollama" else 1)
    cache = tokens * (model.kv_bytes_per_token or 0) * (0.3 if is_quantised(settings) else 1)
    return round((model.weights_bytes or 0) + cache + memory.WORKING_BYTES)


@dataclass(kw_only=True)
class TrialConnection(Connection):
    """It sends requests as an agent would, so that the server's own settings decide the context and the batch."""

    settings: Settings
    give_up_at: float = math.inf  # seconds since 1970

    @classmethod
    def to(cls, connection: Connection, settings: Settings, longest: int) -> "TrialConnection":
        own = cls(**{each.name: getattr(connection, each.name) for each in fields(connection)}, settings=settings)
        own.pinned, own.context, own.client = False, memory.context_for(longest, own.model), connection.client
        return own

    @property
    def can_cause_swapping(self) -> bool:
        return memory.kv_bytes(self.model, self.context) > SWAP_LIMIT_BYTES and not self.model.builtin

    def alone(self, attempt: Callable[[], T], patience_s: float | None = None) -> T:
        """Nobody else knows this server. And a second attempt would hide that its settings make it fail."""
        return attempt()

    def check_context(self) -> None:
        """A context that is too small is a finding, and shows when the server refuses a prompt."""

    def chat(self, conversation: Sequence[str] | Json, max_tokens: int = 1, on_token: OnToken = None) -> Reply:
        chat: Json = conversation if isinstance(conversation, dict) else {"messages": prompts.messages(conversation)}
        if isinstance(self.client, Ollama):
            batch = {BATCH: int(self.settings[BATCH])} if self.settings.get(BATCH, "").isdecimal() else {}
            chat = chat | {"truncate": False, "options": batch | chat.get("options", {})}
        if self.give_up_at < math.inf:
            self.client.http.timeout_s = max(0.001, self.give_up_at - time.time())
        return super().chat(chat, max_tokens, on_token)

    def render(self, chat: Json) -> None:
        """On Ollama, rendering would load the model with other options than the next request's."""

    def memory_bytes(self) -> int | None:
        """Return the memory in use. On a Mac a process's can leave out the GPU's, so Ollama's figure counts too."""
        reported = self.client.loaded_bytes() if isinstance(self.client, Ollama) and machine.is_mac() else 0
        return max(reported, shown.memory_bytes(self.client) or 0) or None
