"""A trial: a few requests that start cold. Every reply is checked before it counts."""

import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from labutils import machine, prompts
from labutils.clients import Client, Json, ModelInfo, Reply
from labutils.clients.base import OnToken, Rendered
from labutils.clients.usage import count_is_null
from labutils.errors import Busy, LabError, Spoiled, Truncated
from labutils.schema import Calibration, Sample, Tag

ATTEMPTS = 3
ATTEMPTS_WHEN_BUSY = 6  # with pauses of over a minute in all, the window of most rate limits
LONGEST_BACKOFF_S = 120
HOSTED_PAUSE_S = 2  # hosted APIs store a prompt in the background
WARMUP_WORDS = 32
MIN_CONTEXT = 2048
STORED_BYTES_BEFORE_UNLOAD = 256 * 2**20

T = TypeVar("T")


def context_for(tokens: int, model: ModelInfo) -> int:
    """The num_ctx for prompts of up to `tokens`, with room for the reply and for our own error in sizing."""
    wanted = max(MIN_CONTEXT, -(-(int(tokens * 1.01) + 128) // 256) * 256)
    return min(wanted, model.context or wanted)


def largest_prompt(context: int) -> int:
    return int(context * 0.995) - 64


def with_retries(attempt: Callable[[], T]) -> T:
    """Repeat the whole attempt, never one request: a retried request may find the cache warm."""
    tried = 0
    while True:
        try:
            return attempt()
        except Spoiled as spoiled:
            tried += 1
            if tried >= (ATTEMPTS_WHEN_BUSY if isinstance(spoiled, Busy) else ATTEMPTS):
                raise
            if isinstance(spoiled, Busy):
                time.sleep(min(LONGEST_BACKOFF_S, 2**tried if spoiled.wait_s is None else spoiled.wait_s))


def truncated(sent: str, read: int) -> Truncated:
    return Truncated(
        f"The server silently cut a prompt: it was sent {sent} and read {read:,} tokens. No timing from it can "
        "be trusted. Give the server a larger context, or lower --tokens or --depth."
    )


@dataclass
class Rig:
    """One model at one context size."""

    client: Client
    name: str
    model: ModelInfo
    context: int
    announce: Callable[[str, int, int], None] = lambda case, cached, total: None
    pinned: bool = True  # False leaves the context to the server, as an ordinary client does
    stored_tokens: int = 0  # an upper bound on what the server holds of our prompts

    @property
    def _context_asked(self) -> int | None:
        return self.context if self.pinned and not self.model.cloud else None

    def chat(self, said: Sequence[str] | Json, max_tokens: int = 1, on_token: OnToken = None) -> Reply:
        """`said` is a conversation's texts, or a request in OpenAI's shape."""
        chat = said if isinstance(said, dict) else {"messages": prompts.messages(said)}
        return self.client.chat(self.name, chat, self._context_asked, max_tokens, on_token)

    def render(self, chat: Json) -> Rendered | None:
        return None if self.model.cloud else self.client.render(self.name, chat, self._context_asked)

    def unload(self) -> None:
        self.stored_tokens = 0
        self.client.unload(self.name)

    def check_context(self) -> None:
        loaded = self.client.loaded_context(self.name)
        if loaded and loaded < self.context:
            raise LabError(
                f"Ollama gave the model a context of {loaded:,} tokens, not the {self.context:,} asked for. "
                "Close other programs that use it, or lower --tokens or --depth."
            )


class Trial:
    """What a notebook's trial function is handed."""

    def __init__(self, rig: Rig, calibration: Calibration, repeat: int = 0, seed: str = "") -> None:
        self.rig = rig
        self.repeat = repeat
        self.samples: list[Sample] = []
        self.random = random.Random(f"{seed} {repeat}")
        self.watch = machine.Watch()
        # A fresh prompt may unload the model to free stored ones. Switch it off to come back to an earlier one.
        self.frees_memory = True
        self._calibration = calibration
        self._sizer = calibration.sizer
        self._previous: Sequence[str] = ()
        self._nonces: list[str] = []  # handed out and not yet sent
        self._warm = False

    def size(self, texts: Sequence[str]) -> int:
        """The tokens that a conversation is expected to take."""
        return self._sizer.size(texts)

    def edit(self, texts: Sequence[str], at_token: int) -> list[str]:
        """The conversation with one word changed, at about that token."""
        return self._sizer.edit(texts, at_token)

    def fresh_prompt(self, tokens: int, article: bool = False) -> str:
        """A system prompt that no server has seen, making a request of `tokens` together with QUESTION."""
        self._nonces.append(nonce := prompts.nonce())
        room = max(0, tokens - self._sizer.smallest)
        if article:
            characters = round(room / self._sizer.per_character)
            repeated = prompts.ARTICLE_SENTENCE * (characters // len(prompts.ARTICLE_SENTENCE) + 1)
            return f"{nonce} {repeated[:characters]}"
        return f"{nonce} {prompts.filler(round(room / self._sizer.per_word), self.random)}"

    def filler(self, tokens: int) -> str:
        return prompts.filler(max(1, round(tokens / self._sizer.per_word)), self.random)

    def turn(self, tokens: int) -> list[str]:
        """A scripted answer and the user's next message, which together add about `tokens`."""
        words = round((tokens - 2 * self._sizer.per_message) / self._sizer.per_word) - 2
        # Always the same first word: with no space before it, a word can take more tokens than elsewhere.
        return [prompts.ANSWER, f"{prompts.QUESTION.split()[0]} {prompts.filler(max(1, words), self.random)}"]

    def unload(self) -> None:
        """Unload the model, so that the next request loads it with no warm-up."""
        self.watch.look()
        self.rig.unload()
        self._warm, self._previous = True, ()

    def get_ready(self, cold: bool = False) -> None:
        """Warm up if needed and, before a cold request, free stored prompts. `ask` does this by itself."""
        stored_bytes = self.rig.stored_tokens * machine.kv_bytes_per_token(self.rig.model)
        if cold and self.frees_memory and self.rig.model.stores_prompts and stored_bytes > STORED_BYTES_BEFORE_UNLOAD:
            self.unload()
            self._warm = False
        if not self._warm:
            self._warm = True
            system = f"{prompts.nonce()} {prompts.filler(WARMUP_WORDS, random.Random(0))}"
            self._send("warm-up", [system, prompts.QUESTION], cold=True).warmup = True
            self.rig.check_context()

    def ask(self, case: str, *texts: str, max_tokens: int = 1, **tags: Tag) -> Sample:
        """Send a conversation: the system prompt, then user and assistant in turn. Tags become columns."""
        if len(texts) < 2 or len(texts) % 2:
            raise LabError("ask() takes a system prompt, then user and assistant in turn, ending with the user.")
        unsent = [nonce for nonce in self._nonces if nonce not in texts[0][:200]]
        cold, self._nonces = unsent != self._nonces, unsent
        self.get_ready(cold)
        sample = self._send(case, texts, cold, max_tokens)
        sample.tags = tags
        return sample

    def send(self, case: str, chat: Json, about: int, reusable: int, **tags: Tag) -> Sample:
        """Send a request in OpenAI's shape, with any tools and effort. Its size is known only roughly."""
        self.get_ready()
        self._previous = ()
        sample = self._timed(case, chat, about, reusable, fewest=about / 2 - 64)
        sample.tags = tags
        return sample

    def _send(self, case: str, texts: Sequence[str], cold: bool, max_tokens: int = 1) -> Sample:
        expected = self.size(texts)
        if expected + max_tokens > self.rig.context:
            raise LabError(
                f"A prompt of about {expected:,} tokens is over the context of {self.rig.context:,}. "
                "Make it shorter, or give open_run a larger `longest`."
            )
        shared = 0
        if self._previous and not cold:
            # Scaled by the server's count, for text that the sizer was not calibrated on.
            scale = self.samples[-1].prompt_tokens / self.size(self._previous)
            shared = round(self._sizer.shared(self._previous, texts) * scale)
        self._previous = texts
        return self._timed(case, texts, expected, shared, 0.97 * expected - 32, cold, max_tokens)

    def _timed(
        self,
        case: str,
        said: Sequence[str] | Json,
        expected: int,
        shared: int,
        fewest: float,
        cold: bool = False,
        max_tokens: int = 1,
    ) -> Sample:
        self.rig.announce(case, shared, expected)
        reply = self.rig.chat(said, max_tokens)

        count_is_total = cold or not self._calibration.counts_new_only
        tokens = reply.prompt_tokens if count_is_total else expected
        if tokens is None:
            raise Spoiled("The server's reply has no token count, so a cut prompt could not be noticed.")
        if tokens < fewest:
            raise truncated(f"about {expected:,} tokens", tokens)
        null_means_miss = self._calibration.reports_cached and count_is_null(reply)
        cached = 0 if null_means_miss else reply.cached_tokens
        if cold and cached and cached > self._sizer.smallest:
            raise Spoiled(f"The server says that it reused {cached:,} tokens of a prompt that it had never seen.")

        self.rig.stored_tokens += tokens - shared
        sample = Sample(
            case=case,
            reply=reply,
            prompt_tokens=tokens,
            prompt_source="reported" if count_is_total else "expected",
            cached_expected=min(shared, tokens - 1),  # the last token is always read again
            cached_reported=cached,
        )
        self.samples.append(sample)
        return sample
