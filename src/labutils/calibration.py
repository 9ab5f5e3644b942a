"""A few short requests that learn how a model counts tokens, what its server reports, and how fast it reads."""

import random

import numpy as np
from numpy.typing import ArrayLike

from labutils import prompts
from labutils.clients import Reply
from labutils.cost import CostModel
from labutils.errors import LabError
from labutils.prompts import ANSWER, ARTICLE_SENTENCE, QUESTION
from labutils.schema import Calibration
from labutils.trial import Rig, Trial, largest_prompt, truncated
from labutils.words import WORDS

LONGEST_READ = 32_768
ENOUGH_S = 2.0  # no longer read follows one that took this long
PROBE_S = 0.2


def count_tokens(rig: Rig, article: bool = True) -> Calibration:
    """How text turns into tokens, and which signals the replies carry. `article`: its sentence will be used."""
    replies: list[Reply] = []

    def count(*texts: str) -> int:
        replies.append(rig.chat(texts))
        return replies[-1].prompt_tokens or 0

    if not count(prompts.nonce(), QUESTION):  # also loads the model
        raise LabError("The server reports no token counts, so a cut prompt could not be noticed. Upgrade it.")
    rig.check_context()
    smallest = count(prompts.nonce(), QUESTION)
    one_more_turn = count(prompts.nonce(), QUESTION, ANSWER, QUESTION) - smallest
    per_character = 0.0
    if article:
        few, many = (count(f"{prompts.nonce()} {ARTICLE_SENTENCE * times}", QUESTION) for times in (2, 14))
        per_character = (many - few) / (12 * len(ARTICLE_SENTENCE))
        if per_character < 0.1:
            raise truncated(f"{14 * len(ARTICLE_SENTENCE)} Japanese characters", many)
    every_word = f"{prompts.nonce()} {prompts.filler(len(WORDS), random.Random(0))}"
    cold, repeated = count(every_word, QUESTION), count(every_word, QUESTION)

    per_word = (cold - smallest) / len(WORDS)
    if per_word < 0.9:
        raise truncated(f"{len(WORDS)} words", cold)
    sizer = prompts.Sizer(
        smallest=smallest,
        per_message=(one_more_turn - per_word * len(f"{ANSWER} {QUESTION}".split())) / 2,
        per_word=per_word,
        per_character=per_character,
    )
    return Calibration(
        sizer=sizer,
        counts_new_only=repeated < cold / 2,
        # Hosted APIs cache nothing this short, but they do say 0.
        reports_cached=replies[-1].cached_tokens is not None,
        has_timer=replies[-2].prefill_s is not None,
        load_s=replies[0].load_s or 0.0,
        replies=replies,
    )


def calibrate(rig: Rig, enough_s: float = ENOUGH_S) -> Calibration:
    """Adds the speed: cold reads that double in size until one takes `enough_s`, then one hit."""
    calibration = count_tokens(rig)
    trial = Trial(rig, calibration)
    limit = min(LONGEST_READ, largest_prompt(rig.context))
    tokens = 512
    while True:
        system = trial.fresh_prompt(tokens)
        cold = trial.ask("calibration", system, QUESTION)
        if tokens == limit or cold.reply.total_s > enough_s:
            break
        tokens = min(limit, 2 * tokens)
    hit = trial.ask("calibration", system, QUESTION).reply

    ladder = [sample.reply for sample in trial.samples[:-1] if not sample.warmup]
    reads = [(0, read.prompt_tokens or 0, read.total_s) for read in [*calibration.replies[1:-1], *ladder]]
    # The longest read and its hit count most: the plan extrapolates from them.
    reads += [reads[-1], (cold.prompt_tokens, cold.prompt_tokens, hit.total_s)] * len(reads)
    cost = CostModel.fit(*zip(*reads, strict=True))
    sizes = np.arange(128, tokens + 1, 64)
    calibration.cost = cost
    calibration.probe_tokens = int(sizes[np.abs(cost.seconds(0, sizes) - cost.a - PROBE_S).argmin()])
    calibration.reports_cached |= hit.cached_tokens is not None
    calibration.replies += [sample.reply for sample in trial.samples]
    return calibration


def expected_seconds(calibration: Calibration, cached: ArrayLike, total: ArrayLike) -> float:
    """How long the caller should wait for a request, or for several in all."""
    if calibration.cost is None:
        return 0.0
    return float(np.sum(calibration.cost.seconds(cached, total)))
