"""A trial: a few requests that start cold. Every reply is checked before it counts."""

import random
from collections import defaultdict
from collections.abc import Sequence
from typing import TypeVar

from labutils import prompts
from labutils.clients.usage import Json
from labutils.common.errors import LabError, Spoiled, Swapping, Truncated
from labutils.runs.conditions import SWAP_LIMIT_BYTES, Conditions, busy_limit
from labutils.runs.records import Calibration, Sample, Tag
from labutils.runs.server_facts import count_is_null
from labutils.servers import machine, memory
from labutils.servers.connection import Connection
from labutils.servers.other_clients import LOAD_MARGIN_S
from labutils.servers.other_programs import LoadWatch, cores_used
from labutils.servers.retries import QUIET_S
from labutils.stats import CLEAR_HIT, SHORTEST_TIMED_S

HOSTED_PAUSE_S = 2  # hosted APIs store a prompt in the background
WARMUP_WORDS = 32
STORED_BYTES_BEFORE_UNLOAD = 256 * 2**20
HITS = 5
HITS_S = 1.0  # no further hit follows once they have taken this long, as they do where the cache fails
LEFT_OUT_IN_A_ROW = 3

T = TypeVar("T")


def truncation_error(sent: str, read: int) -> Truncated:
    return Truncated(
        f"The server silently cut a prompt: it was sent {sent} and read {read:,} tokens. No timing from it can "
        "be trusted. Give the server a larger context, or lower --tokens or --depth."
    )


class Trial:
    """What a notebook's trial function is handed."""

    def __init__(self, connection: Connection, calibration: Calibration, repeat: int = 0, seed: str = "") -> None:
        self.connection = connection
        self.repeat = repeat
        self.samples: list[Sample] = []
        self.random = random.Random(f"{seed} {repeat}")
        self.watch = LoadWatch()
        # A fresh prompt may unload the model to free stored ones. Switch it off to come back to an earlier one.
        self.frees_memory = True
        self.stops_on_swapping = False
        self.calibration = calibration
        self._sizer = calibration.sizer
        self._previous: Sequence[str] = ()
        self._nonces: list[str] = []  # handed out and not yet sent
        self._warm = False
        self._may_load = True  # the next request may start a process for the model
        self._missed_a_hit = False

    def size(self, texts: Sequence[str]) -> int:
        """Return the tokens that a conversation is expected to take."""
        return self._sizer.size(texts)

    def edit(self, texts: Sequence[str], at_token: int) -> list[str]:
        """Return the conversation with one word changed, at about that token."""
        return self._sizer.edit(texts, at_token)

    def fresh_prompt(self, tokens: int, article: bool = False) -> str:
        """Return a system prompt that no server has seen, making a request of `tokens` together with QUESTION."""
        nonce = prompts.nonce()
        self._nonces.append(nonce)
        room = max(0, tokens - self._sizer.smallest)
        if article:
            characters = round(room / self._sizer.per_character)
            repeated = prompts.ARTICLE_SENTENCE * (characters // len(prompts.ARTICLE_SENTENCE) + 1)
            return f"{nonce} {repeated[:characters]}"
        return f"{nonce} {prompts.filler(round(room / self._sizer.per_word), self.random)}"

    def fresh(self, text: str) -> str:
        """Return your own system prompt with a random number before it, so that no server has seen it."""
        self._nonces.append(prompts.nonce())
        return f"{self._nonces[-1]} {text}"

    def filler(self, tokens: int) -> str:
        return prompts.filler(max(1, round(tokens / self._sizer.per_word)), self.random)

    def turn(self, tokens: int) -> list[str]:
        """Return a scripted answer and the user's next message, which together add about `tokens`."""
        words = round((tokens - 2 * self._sizer.per_message) / self._sizer.per_word) - 2
        # Always the same first word: with no space before it, a word can take more tokens than elsewhere.
        return [prompts.ANSWER, f"{prompts.QUESTION.split()[0]} {prompts.filler(max(1, words), self.random)}"]

    def in_rotation(self, cases: Sequence[T]) -> list[T]:
        """Return the cases in an order that moves on with each repeat, so that none always goes first."""
        first = self.repeat % len(cases)
        return [*cases[first:], *cases[:first]]

    def unload(self) -> None:
        """Unload the model, so that the next request loads it with no warm-up."""
        self.watch.others_cpu_s()  # a last reading of the model's process, before it ends
        self.connection.unload()
        self.watch.look_at_swap()
        self._warm, self._previous, self._may_load = True, (), True

    def make_room(self) -> bool:
        """Unload the model if storing the present conversation could make the machine swap. Return whether we did."""
        if not (self.connection.room and self.connection.room.is_tight(self.connection.model, self.connection.context)):
            return False
        self.unload()
        self._warm = False
        return True

    def get_ready(self, cold: bool = False) -> None:
        """Warm up if needed and, before a cold request, free stored prompts. `ask` does this by itself."""
        stored_bytes = memory.kv_bytes(self.connection.model, self.connection.stored_tokens)
        if (
            cold
            and self.frees_memory
            and self.connection.model.stores_prompts
            and stored_bytes > STORED_BYTES_BEFORE_UNLOAD
        ):
            self.unload()
            self._warm = False
        if not self._warm:
            self._warm = True
            system = f"{prompts.nonce()} {prompts.filler(WARMUP_WORDS, random.Random(0))}"
            self._send("warm-up", [system, prompts.QUESTION], cold=True)
            self.connection.check_context()

    def ask(self, case: str, *texts: str, max_tokens: int = 1, **tags: Tag) -> Sample:
        """Send a conversation: the system prompt, then user and assistant in turn. Tags become columns."""
        if len(texts) < 2 or len(texts) % 2:
            raise LabError("ask() takes a system prompt, then user and assistant in turn, ending with the user.")
        unsent = [nonce for nonce in self._nonces if nonce not in texts[0][:200]]
        cold = unsent != self._nonces  # it opens with a fresh prompt
        self._nonces = unsent
        self.get_ready(cold)
        is_first = not self._counted()
        sample = self._send(case, texts, cold, max_tokens)
        if is_first and not cold and self._began_warm(sample):
            raise LabError(
                f"The trial began warm: the server already held the prompt of its first request, “{case}”, so no "
                "time from it can be trusted. Send your own text as trial.fresh(text), which makes it new."
            )
        sample.tags = tags
        return sample

    def come_back(self, case: str, earlier: Sequence[str], added: Sequence[str], **tags: Tag) -> Sample:
        """Go on with a conversation from before other requests. A server that still holds it reads only `added`."""
        self._previous = earlier
        sample = self.ask(case, *earlier, *added)
        sample.tags = tags
        return sample

    def seconds(self, sample: Sample) -> float:
        """Return a request's seconds as the samples will show them."""
        return self.calibration.seconds(sample.reply)

    def was_reused(self, sample: Sample, cold: Sample) -> bool:
        """Return whether most of a prompt came from the cache: by the server's count, or by time against `cold`."""
        if sample.cached_reported is not None:
            return sample.cached_reported > cold.prompt_tokens / 2
        return CLEAR_HIT * self.seconds(sample) < self.seconds(cold)

    def _began_warm(self, sample: Sample) -> bool:
        if sample.cached_reported is not None:
            return sample.cached_reported > max(2 * self._sizer.smallest, sample.prompt_tokens / 20)
        cost = self.calibration.cost
        cold_s = float(cost.seconds(0, min(sample.prompt_tokens, 2 * cost.longest))) - cost.a if cost else 0
        return cold_s > 2 * SHORTEST_TIMED_S and self.seconds(sample) < cold_s / 4

    def expiry_s(self) -> float | None:
        """Return for how long the server says that it will keep the model loaded, where it tells."""
        return self.connection.client.seconds_to_expiry(self.connection.name) if self.connection.local else None

    def most_stored(self, tokens: int) -> int | None:
        """Return how many conversations of this size the server may store in a quarter of this machine's memory."""
        room, model = self.connection.room, self.connection.model
        if room is None or not model.stores_prompts or room.stored_limit <= room.physical // 4:
            return None
        return max(2, room.physical // 4 // memory.kv_bytes(model, tokens))

    def ask_hits(self, case: str, *texts: str, **tags: Tag) -> list[Sample]:
        """Repeat a conversation that the server has just read, up to five times. One hit is too short to time well."""
        slowest_s = max((self.calibration.seconds(sample.reply) for sample in self._counted()), default=0.0)
        hits: list[Sample] = []
        while len(hits) < HITS and sum(hit.reply.total_s for hit in hits) < HITS_S:
            hit = self.ask(case, *texts)
            hit.tags = dict(tags)
            if SHORTEST_TIMED_S < slowest_s < CLEAR_HIT * self.calibration.seconds(hit.reply):
                self._missed_a_hit = True
            if not self.leave_out_if_disturbed(hit):
                hits.append(hit)
        return hits

    def leave_out_if_disturbed(self, sample: Sample) -> bool:
        """Return True if other programs were busy during this request and are calm now, so that it can be redone."""
        if not (self.connection.local and self.connection.redoing_helps) or self.connection.allowance:
            return False
        if _cores_used([sample]) <= busy_limit(machine.cores()):
            return False
        if all(earlier.left_out for earlier in self.samples[-1 - LEFT_OUT_IN_A_ROW : -1]):
            return False
        sample.left_out = self.connection.wait_for_calm(self.watch)
        return sample.left_out

    def send(self, case: str, chat: Json, rough_size: int, reusable: int, **tags: Tag) -> Sample:
        """Send a request in OpenAI's shape, with any tools and effort. Its size is known only roughly."""
        self.get_ready()
        self._previous = ()
        sample = self._timed(case, chat, rough_size, reusable, fewest=rough_size / 2 - 64)
        sample.tags = tags
        return sample

    def conditions(self) -> Conditions:
        """Return what else has happened on the machine since the trial began."""
        conditions = self.watch.stop()
        by_case = defaultdict(list)
        for sample in self._counted():
            by_case[sample.case].append(sample)
        conditions.peak_other_cores = round(max(map(_cores_used, by_case.values()), default=0.0), 2)
        return conditions

    def finish(self) -> Conditions:
        """Make sure that the server was ours to the end. A hit that missed gets a longer look for another client."""
        conditions = self.conditions()
        if self.connection.lookout:
            self.connection.lookout.listen(QUIET_S if self._missed_a_hit else 0)
        self.connection.check_context()
        return conditions

    def _counted(self) -> list[Sample]:
        return [sample for sample in self.samples if not (sample.warmup or sample.left_out)]

    def _send(self, case: str, texts: Sequence[str], cold: bool, max_tokens: int = 1) -> Sample:
        expected = self.size(texts)
        if expected + max_tokens > self.connection.context:
            raise LabError(
                f"A prompt of about {expected:,} tokens is over the context of {self.connection.context:,}. "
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
        conversation: Sequence[str] | Json,
        expected: int,
        shared: int,
        fewest: float,
        cold: bool = False,
        max_tokens: int = 1,
    ) -> Sample:
        self.connection.announce(case, min(shared, expected - 1), expected)
        others_before = self.watch.others_cpu_s()
        reply = self.connection.chat(conversation, max_tokens)
        if self._may_load:
            self.watch.find_server()
        # A server that loads the model for every request has ended its process before we could count it as ours.
        load_unseen = not self._may_load and (reply.load_s or 0) > max(LOAD_MARGIN_S, reply.total_s / 4)
        self._may_load = False
        other_cpu_s = self.watch.others_cpu_s() - others_before

        count_is_total = cold or not self.calibration.counts_new_only
        tokens = reply.prompt_tokens if count_is_total else expected
        if tokens is None:
            raise Spoiled("The server's reply has no token count, so a cut prompt could not be noticed.")
        if tokens < fewest:
            raise truncation_error(f"about {expected:,} tokens", tokens)
        null_means_miss = self.calibration.reports_cached and count_is_null(reply)
        cached = 0 if null_means_miss else reply.cached_tokens
        if cold and cached and cached > self._sizer.smallest:
            raise Spoiled(f"The server says that it reused {cached:,} tokens of a prompt that it had never seen.")

        self.connection.stored_tokens += tokens - shared
        sample = Sample(
            case=case,
            reply=reply,
            prompt_tokens=tokens,
            prompt_source="reported" if count_is_total else "expected",
            cached_expected=min(shared, tokens - 1),  # the last token is always read again
            cached_reported=cached,
            warmup=cold and case == "warm-up",
            other_cpu_s=round(other_cpu_s, 3) if self.watch.sees_others and not load_unseen else 0.0,
        )
        self.samples.append(sample)
        self._check_swap()
        return sample

    def _check_swap(self) -> None:
        if not self.stops_on_swapping:
            return
        self.watch.look_at_swap()
        if self.watch.swap_growth_bytes > SWAP_LIMIT_BYTES:
            raise Swapping(
                f"The machine swapped with {self.connection.model.name} at a context of "
                f"{self.connection.context:,} tokens, so the trial was stopped. Close other programs, or measure a "
                "smaller size."
            )


def _cores_used(samples: Sequence[Sample]) -> float:
    """Return the cores that other programs used during these requests."""
    cpu_s = sum(sample.other_cpu_s for sample in samples)
    return cores_used(cpu_s, sum(sample.reply.total_s for sample in samples), len(samples))
