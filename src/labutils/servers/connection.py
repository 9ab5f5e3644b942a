"""A connection reaches one model at one context size. Every request goes through it, and so past its guards."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

import msgspec

from labutils import prompts
from labutils.clients.address import Address
from labutils.clients.allowance import Allowance
from labutils.clients.base import Client, Rendered
from labutils.clients.detect import client_for
from labutils.clients.http import OnToken
from labutils.clients.ollama import Ollama
from labutils.clients.usage import Json
from labutils.common.errors import Busy, LabError, OtherClient, Refused
from labutils.runs.conditions import SWAP_LIMIT_BYTES
from labutils.runs.records import Location
from labutils.runs.server_facts import ModelInfo, Reply, ServerInfo
from labutils.servers import memory
from labutils.servers.other_clients import Lookout
from labutils.servers.other_programs import LoadWatch
from labutils.servers.retries import until_alone, with_retries

CALM_PATIENCE_S = 5
TEMPLATE_TOKENS = 256  # the most that a template is taken to add to a request

T = TypeVar("T")


@dataclass(kw_only=True)
class Connection:
    """A study hands these fields to its notebooks. They hold an address and maybe a key, so they are never stored."""

    address: Address
    server: ServerInfo
    location: Location
    name: str  # what the server calls the model
    model: ModelInfo  # as a run stores it, with no private name
    owner: int  # the process that removes any model created through this connection
    context: int = memory.MIN_CONTEXT
    pinned: bool = True  # False leaves the context to the server, as an ordinary client does
    flag: bool | None = None  # whether the user says that the server was started with its cache-report flag
    room: memory.Room | None = None  # where we load the model ourselves
    allowance: Allowance | None = None

    def __post_init__(self) -> None:
        self.announce: Callable[[str, int, int], None] = lambda case, cached, total: None
        self.stored_tokens = 0  # an upper bound on what the server holds of our prompts
        self.lookout: Lookout | None = None
        self.redoing_helps = True  # False after every attempt at a trial was disturbed, until one is not
        self._calm_patience_s: float = CALM_PATIENCE_S

    @cached_property
    def client(self) -> Client:
        client = with_retries(lambda: client_for(self.address))
        if client.server != self.server:
            raise LabError("Another server has taken the place of the one being measured. Start a new run.")
        if isinstance(client, Ollama):
            client.owner = self.owner
        return client

    def sized_for(self, longest: int) -> "Connection":
        """Return a new connection whose context holds prompts of up to `longest` tokens."""
        sized = replace(self, context=memory.context_for(longest, self.model))
        sized.stored_tokens = sized.context  # what the server holds from before is unknown, so it is taken to be much
        return sized

    @property
    def local(self) -> bool:
        """Whether the model runs on this machine, so that other programs can slow it."""
        return self.location != "remote" and not self.model.cloud

    @property
    def paid(self) -> bool:
        """Whether it may bill: it has a key, a cloud model, or HTTPS to another machine."""
        hosted = self.address.url.startswith("https://") and not self.address.is_loopback
        return self.model.cloud or hosted or self.address.has_credential

    def alone(self, attempt: Callable[[], T], patience_s: float | None = None) -> T:
        """Return the result of an attempt during which no other program was seen to use the server."""

        def watched() -> T:
            self.lookout = None if self.model.cloud else Lookout(self.client)
            try:
                return attempt()
            finally:
                self.lookout = None

        return until_alone(self.client, watched, patience_s)

    @property
    def _context_asked(self) -> int | None:
        return self.context if self.pinned and not self.model.cloud else None

    @property
    def can_cause_swapping(self) -> bool:
        """Whether a smaller context would free enough memory to matter."""
        return bool(self.room and self.pinned) and memory.kv_bytes(self.model, self.context) > SWAP_LIMIT_BYTES

    def chat(self, conversation: Sequence[str] | Json, max_tokens: int = 1, on_token: OnToken = None) -> Reply:
        """Send a conversation, given as its texts or as a request in OpenAI's shape."""
        chat = conversation if isinstance(conversation, dict) else {"messages": prompts.messages(conversation)}
        if self.lookout:
            self.lookout.before_request()
        try:
            reply = self._chat_within_allowance(chat, max_tokens, on_token)
        except Refused:
            if self.lookout:
                self.lookout.forget()
            raise
        if self.lookout:
            self.lookout.after_request(reply)
        return reply

    def _chat_within_allowance(self, chat: Json, max_tokens: int, on_token: OnToken) -> Reply:
        if not self.allowance:
            return self.client.chat(self.name, chat, self._context_asked, max_tokens, on_token)
        most = len(msgspec.json.encode(chat)) + TEMPLATE_TOKENS  # no token is shorter than a byte
        self.allowance.reserve(most)
        try:
            reply = self.client.chat(self.name, chat, self._context_asked, max_tokens, on_token)
        except (Busy, Refused):  # neither is billed
            self.allowance.give_back(most)
            raise
        self.allowance.give_back(most - (reply.prompt_tokens or most))
        return reply

    def render(self, chat: Json) -> Rendered | None:
        if self.model.cloud:
            return None
        with self.unwatched():
            return self.client.render(self.name, chat, self._context_asked)

    @contextmanager
    def unwatched(self) -> Iterator[None]:
        """Stop looking out for other clients, while we do what would pass for one, such as two requests at once."""
        lookout, self.lookout = self.lookout, None
        try:
            yield
        finally:
            self.lookout = lookout
            if lookout:
                lookout.forget()

    def unload(self) -> None:
        self.stored_tokens = 0
        with self.unwatched():
            self.client.unload(self.name)

    def check_context(self) -> None:
        if self.model.engine == "mlx":  # it keeps the context of its first load, and that is only advice
            return
        loaded = self.client.loaded_context(self.name)
        if loaded and loaded < self.context:
            raise OtherClient.seen(
                f"Ollama holds the model with a context of {loaded:,} tokens, not our {self.context:,}; "
                "a lack of memory can also cause that"
            )

    def would_store(self, tokens: int) -> bool:
        """Return False if the limit that we set on a private server drops a prompt that its default would keep."""
        if self.room is None or self.model.engine != "llama-server":
            return True
        return not self.room.stored_limit < memory.kv_bytes(self.model, tokens) <= memory.STORED_PROMPTS_LIMIT

    def wait_for_calm(self, watch: LoadWatch) -> bool:
        """Wait for other programs to calm down, and return whether they did.

        After one long wait in vain we only glance, so that a machine that is always busy costs little time.
        """
        calm = watch.wait_for_calm(self._calm_patience_s)
        self._calm_patience_s = CALM_PATIENCE_S if calm else 0
        return calm
