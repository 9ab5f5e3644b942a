"""A rig is one model at one context size. Every request goes through it, and so past its guards."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import msgspec

from labutils import memory, prompts
from labutils.allowance import Allowance
from labutils.clients import Client, Json, ModelInfo, Reply
from labutils.clients.base import OnToken, Rendered
from labutils.errors import Busy, OtherClient, Refused
from labutils.other_clients import Lookout
from labutils.watch import SWAP_LIMIT_BYTES, Watch

CALM_PATIENCE_S = 5
TEMPLATE_TOKENS = 256  # the most that a template is taken to add to a request


@dataclass
class Rig:
    client: Client
    name: str
    model: ModelInfo
    context: int
    announce: Callable[[str, int, int], None] = lambda case, cached, total: None
    pinned: bool = True  # False leaves the context to the server, as an ordinary client does
    stored_tokens: int = 0  # an upper bound on what the server holds of our prompts
    local: bool = False  # the model runs on this machine, so other programs can slow it
    room: memory.Room | None = None  # where we load the model ourselves
    allowance: Allowance | None = None
    lookout: Lookout | None = None
    calm_patience_s: float = CALM_PATIENCE_S
    redoing_helps: bool = True  # False after every attempt at a trial was disturbed, until one is not

    @property
    def _context_asked(self) -> int | None:
        return self.context if self.pinned and not self.model.cloud else None

    @property
    def can_cause_swapping(self) -> bool:
        """Whether a smaller context would free enough memory to matter."""
        return bool(self.room and self.pinned) and memory.kv_bytes(self.model, self.context) > SWAP_LIMIT_BYTES

    def chat(self, said: Sequence[str] | Json, max_tokens: int = 1, on_token: OnToken = None) -> Reply:
        """`said` is a conversation's texts, or a request in OpenAI's shape."""
        chat = said if isinstance(said, dict) else {"messages": prompts.messages(said)}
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
        """For what would pass for another client's work, such as two requests of ours at once."""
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
        size = memory.kv_bytes(self.model, tokens)
        limited = self.room and self.model.engine == "llama-server"
        return not (limited and self.room and self.room.stored_limit < size <= memory.STORED_PROMPTS_LIMIT)

    def wait_for_calm(self, watch: Watch) -> bool:
        """After one long wait in vain we only glance, so that a machine that is always busy costs little time."""
        calm = watch.wait_for_calm(self.calm_patience_s)
        self.calm_patience_s = CALM_PATIENCE_S if calm else 0
        return calm
