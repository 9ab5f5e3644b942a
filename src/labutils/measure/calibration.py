"""A few short requests that learn how a model counts tokens, what its server reports, and how fast it reads."""

import random

import numpy as np
from numpy.typing import ArrayLike

from labutils import prompts
from labutils.analysis.cost_model import CostModel
from labutils.common.errors import LabError
from labutils.common.filler_words import WORDS
from labutils.measure.trial import Trial, truncation_error
from labutils.prompts import ANSWER, ARTICLE_SENTENCE, QUESTION
from labutils.runs.records import Calibration, Sample
from labutils.runs.server_facts import Reply
from labutils.servers.connection import Connection
from labutils.servers.memory import largest_prompt
from labutils.servers.models import BUILTIN
from labutils.stats import CLEAR_HIT

LONGEST_READ = 32_768
ENOUGH_S = 2.0  # no longer read follows one that took this long
PROBE_S = 0.2
CURVE_SHOWS_S = 0.25


def count_tokens(connection: Connection, article: bool = True) -> Calibration:
    """Learn how the model counts our text, and which signals its replies carry.

    With `article`, the tokens of article 1's Japanese sentence are counted too.
    """
    replies: list[Reply] = []

    def count(*texts: str) -> int:
        replies.append(connection.chat(texts))
        return replies[-1].prompt_tokens or 0

    if not count(prompts.nonce(), QUESTION):  # also loads the model
        raise LabError("The server reports no token counts, so a cut prompt could not be noticed. Upgrade it.")
    connection.check_context()
    smallest = count(prompts.nonce(), QUESTION)
    one_more_turn = count(prompts.nonce(), QUESTION, ANSWER, QUESTION) - smallest
    per_character = 0.0
    if article:
        few, many = (count(f"{prompts.nonce()} {ARTICLE_SENTENCE * times}", QUESTION) for times in (2, 14))
        per_character = (many - few) / (12 * len(ARTICLE_SENTENCE))
        if per_character < 0.1:
            raise truncation_error(f"{14 * len(ARTICLE_SENTENCE)} Japanese characters", many)
    every_word = f"{prompts.nonce()} {prompts.filler(len(WORDS), random.Random(0))}"
    cold, repeated = count(every_word, QUESTION), count(every_word, QUESTION)

    per_word = (cold - smallest) / len(WORDS)
    if per_word < 0.9:
        raise truncation_error(f"{len(WORDS)} words", cold)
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
        # The timer of Ollama's MLX runner leaves out restoring the cache and the last token: all of a hit.
        has_timer=replies[-2].prefill_s is not None and connection.model.engine != "mlx",
        load_s=replies[0].load_s or 0.0,
        replies=replies,
    )


def calibrate(connection: Connection, enough_s: float = ENOUGH_S) -> Calibration:
    """Count tokens, then learn the model's speed from cold reads that double in size and from one hit.

    If the model turns out to resume in steps, its record is marked.
    """
    calibration = count_tokens(connection)
    trial = Trial(connection, calibration)
    limit = min(LONGEST_READ, largest_prompt(connection.context))
    tokens, taken = 512, []
    while True:
        system = trial.fresh_prompt(tokens)
        cold = trial.ask("calibration", system, QUESTION)
        if trial.leave_out_if_disturbed(cold):
            continue
        taken.append(cold.reply.total_s)
        # Four times the tokens in over eight times as long: the quadratic term already outweighs the rest.
        curve_shows = len(taken) > 2 and taken[-1] > max(CURVE_SHOWS_S, 8 * taken[-3])
        if tokens == limit or taken[-1] > enough_s or curve_shows:
            break
        tokens = min(limit, 2 * tokens)
    hit = trial.ask("calibration", system, QUESTION).reply

    ladder = [sample.reply for sample in trial.samples[:-1] if not (sample.warmup or sample.left_out)]
    reads = [(0, read.prompt_tokens or 0, read.total_s) for read in [*calibration.replies[1:-1], *ladder]]
    # The longest read and its hit count most: the plan extrapolates from them.
    reads += [reads[-1], (cold.prompt_tokens, cold.prompt_tokens, hit.total_s)] * len(reads)
    cost = CostModel.fit(*zip(*reads, strict=True))
    sizes = np.arange(128, tokens + 1, 64)
    calibration.cost = cost
    calibration.probe_tokens = int(sizes[np.abs(cost.seconds(0, sizes) - cost.a - PROBE_S).argmin()])
    calibration.reports_cached |= hit.cached_tokens is not None
    calibration.output_s = min(hit.prefill_s if calibration.has_timer and hit.prefill_s else hit.total_s, cost.a)
    calibration.replies += [sample.reply for sample in trial.samples]
    is_our_plain_model = connection.model.name == BUILTIN
    if not (connection.model.stepped or is_our_plain_model or connection.allowance):  # unknown so far, and free to ask
        connection.model.stepped = _resumes_in_steps(trial, calibration, [system, QUESTION], cold, hit)
    trial.finish()
    return calibration


def _resumes_in_steps(trial: Trial, calibration: Calibration, texts: list[str], cold: Sample, hit: Reply) -> bool:
    """Return whether a late edit loses far more than what follows it. Not every server describes a model's layers."""
    cold_s = calibration.seconds(cold.reply)
    if CLEAR_HIT * calibration.seconds(hit) > cold_s:  # nothing is reused, or time cannot show it
        return False
    for position in (0.8, 0.75, 0.7):  # all three must lose it, so that one slow read decides nothing
        texts = trial.edit(texts, round(position * cold.prompt_tokens))
        edited = trial.ask("calibration", *texts)
        trial.leave_out_if_disturbed(edited)
        if edited.cached_reported is not None:
            lost = edited.cached_reported < edited.cached_expected - 0.15 * edited.prompt_tokens
        else:
            lost = calibration.seconds(edited.reply) > 0.8 * cold_s
        if not lost:
            return False
    return True


def expected_seconds(calibration: Calibration, cached: ArrayLike, total: ArrayLike) -> float:
    """Return how long the caller should wait for a request, or for several in all."""
    if calibration.cost is None:
        return 0.0
    return float(np.sum(calibration.cost.seconds(cached, total)))
