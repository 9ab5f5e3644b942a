"""Finds out in a few requests whether the prompt cache works on a server and model."""

import time
from contextlib import ExitStack
from statistics import median
from typing import Literal

import msgspec

from labutils import prompts
from labutils.analysis.verdicts import HOSTED_RULES
from labutils.clients.allowance import ask_for_allowance
from labutils.clients.base import Client
from labutils.clients.ollama import Ollama
from labutils.common.errors import LabError, Overflow
from labutils.measure.calibration import count_tokens
from labutils.measure.trial import HOSTED_PAUSE_S, Trial
from labutils.prompts import QUESTION
from labutils.runs.description import may_be_hosted, server_name
from labutils.runs.records import Calibration, Sample
from labutils.servers import machine, memory
from labutils.servers.connection import Connection
from labutils.servers.other_programs import LoadWatch
from labutils.stats import CLEAR_HIT, estimate

AGENT_TOKENS = 16_000  # the first request of the larger coding agents
ROUNDS = 3
COLD_READ_S = 0.8
SHORTEST, LONGEST = 400, 6_000
HOSTED_TOKENS = 4_400  # some hosted models cache nothing under 4,096 tokens
HOSTED_CONTEXT = 8_192  # assumed where an API does not say
# Nine prompts, the calibration, and room for the last prompt to have a token in each of its bytes.
HOSTED_LIMIT = 16 * HOSTED_TOKENS
CLEAR_MISS = 1.5
PATIENCE_S = 10  # for another client to stop


class CheckResult(msgspec.Struct, kw_only=True):
    """What --json prints. None is "cannot be told"."""

    verdict: Literal["working", "not_working", "cannot_tell"]
    reason: str
    speedup: float | None = None
    speedup_low: float | None = None
    speedup_high: float | None = None
    clock: str | None = None
    reports_cached_tokens: bool | None = None
    head_edit_breaks: bool | None = None
    survives_other_conversation: bool | None = None
    agent_prompt: Literal["fits", "refused", "silently_truncated"] | None = None
    default_context: int | None = None
    prompt_tokens: int | None = None
    server: str | None = None
    model: str | None = None
    warnings: list[str] = []


def loaded_model(client: Client) -> str | None:
    """Return the chat model that Ollama has loaded, if there is exactly one. It is what the user's agent uses."""
    loaded = client.running_models() if isinstance(client, Ollama) else []
    chat_models = [name for name in loaded if client.model_info(name)]  # not an editor's model for embeddings
    return chat_models[0] if len(chat_models) == 1 else None


def check_cache(connection: Connection, yes: bool) -> CheckResult:
    client, model = connection.client, connection.model
    has_shown_that_it_fits = isinstance(client, Ollama) and connection.name in client.running_models()
    memory.fit_prompt(model, None if has_shown_that_it_fits else connection.room, 2_000)
    connection.pinned, connection.context = False, 0  # the server's own defaults are what an agent gets
    with ExitStack() as stack:
        if connection.local:
            stack.enter_context(machine.only_measurement(wait=False))
        if connection.paid:
            connection.allowance = stack.enter_context(ask_for_allowance(HOSTED_LIMIT, yes))
        print(f"Checking {model.name} ...", flush=True)
        calibration = connection.alone(lambda: count_tokens(connection, article=False), PATIENCE_S)
        # On MLX the loaded context is only advice, and the model's own is the limit.
        limited_at_load = isinstance(client, Ollama) and model.engine != "mlx"
        context = client.loaded_context(connection.name) if limited_at_load else model.context
        connection.context = context or (HOSTED_CONTEXT if connection.paid else memory.MIN_CONTEXT)
        samples, busy = connection.alone(lambda: _send_rounds(connection, calibration), PATIENCE_S)
        if busy and connection.wait_for_calm(LoadWatch()):
            samples, busy = connection.alone(lambda: _send_rounds(connection, calibration), PATIENCE_S)
        result = _result_of(samples, calibration, may_be_hosted(client.server, model))
        result.agent_prompt = _fate_of_an_agents_prompt(connection, calibration, context)
    result.server = server_name(client.server.kind, client.server.version)
    if connection.location == "private":
        result.server += ", started for this check"
    result.model, result.default_context = model.name, context
    if model.instead_of:
        result.warnings.append(
            f"{model.instead_of} is not installed, so this is the built-in model. Name yours with --model."
        )
    if busy:
        result.warnings.append("Other programs were busy, so the speedup may be off. Close them and check again.")
    return result


def _send_rounds(connection: Connection, calibration: Calibration) -> tuple[list[Sample], bool]:
    """Return the samples, and whether other programs on this machine were busy meanwhile."""
    known = calibration.replies[-2]  # its longest cold read
    speed = (known.prompt_tokens or 0) / calibration.seconds(known)
    tokens = HOSTED_TOKENS if connection.allowance else max(SHORTEST, min(LONGEST, round(speed * COLD_READ_S)))
    tokens = min(tokens, memory.largest_prompt(connection.context))
    trial = Trial(connection, calibration)
    trial.frees_memory = False  # an unload would forget the first conversation
    for number in range(ROUNDS):
        system = trial.fresh_prompt(tokens)
        trial.ask("cold", system, QUESTION, round=number)
        if connection.allowance:
            time.sleep(0 if connection.local else HOSTED_PAUSE_S)
            trial.ask("repeated", system, QUESTION, round=number)
        else:
            trial.ask_hits("repeated", system, QUESTION, round=number)
    trial.ask("other", trial.fresh_prompt(tokens), QUESTION)
    trial.ask("return", system, QUESTION)
    trial.ask("head edit", f"X{system}", QUESTION)
    conditions = trial.finish()
    return [sample for sample in trial.samples if not sample.left_out], connection.local and conditions.busy(
        machine.cores()
    )


def _result_of(samples: list[Sample], calibration: Calibration, maybe_hosted: bool) -> CheckResult:
    def case(name: str) -> list[Sample]:
        return [sample for sample in samples if sample.case == name]

    def seconds(sample: Sample) -> float:
        return calibration.seconds(sample.reply)

    def middle_repeat(cold: Sample) -> Sample:
        own = sorted((sample for sample in case("repeated") if sample.tags == cold.tags), key=seconds)
        return own[(len(own) - 1) // 2]

    colds = case("cold")
    repeats = [middle_repeat(cold) for cold in colds]
    cold_s = median(map(seconds, colds))
    speedup = estimate(seconds(cold) / seconds(repeat) for cold, repeat in zip(colds, repeats, strict=True))
    timed, time_shows_hits = calibration.has_timer, calibration.time_shows_hits(cold_s)

    def hit(sample: Sample) -> bool | None:
        faster = cold_s / seconds(sample)
        by_time = None
        if time_shows_hits and not CLEAR_MISS <= faster < CLEAR_HIT:
            by_time = faster >= CLEAR_HIT
        if sample.cached_reported is None:
            return by_time
        by_count = sample.cached_reported > sample.prompt_tokens / 2
        # A hosted API's queue can hide a hit from the caller's clock. Any other disagreement is left open.
        return by_count if by_time in (None, by_count) or (by_count and not timed) else None

    hits = [hit(sample) for sample in repeats]
    counted = any(sample.cached_reported is not None for sample in repeats)
    if hits.count(True) > ROUNDS / 2 and False not in hits:
        result = CheckResult(verdict="working", reason="A repeated prompt is not read again.")
        head = hit(case("head edit")[0])
        result.head_edit_breaks = None if head is None else not head
        result.survives_other_conversation = hit(case("return")[0])
    elif hits.count(False) > ROUNDS / 2 and True not in hits:
        if maybe_hosted and not timed:
            reason = f"A repeated prompt of {colds[0].prompt_tokens:,} tokens was read again. {HOSTED_RULES}"
            result = CheckResult(verdict="cannot_tell", reason=reason)
        else:
            advice = "Look for a setting that turns caching off or unloads the model, or a proxy that changes requests."
            result = CheckResult(verdict="not_working", reason=f"A repeated prompt is read again in full. {advice}")
    elif counted or time_shows_hits:
        result = CheckResult(verdict="cannot_tell", reason="The signals disagree. Check again when the server is idle.")
    else:
        reason = "The server reports no count and no timer, and its wait hardly depends on the prompt."
        result = CheckResult(verdict="cannot_tell", reason=reason)
    result.speedup, result.speedup_low, result.speedup_high = speedup.value, speedup.low, speedup.high
    result.clock = "server" if timed else "caller"
    result.reports_cached_tokens, result.prompt_tokens = counted, colds[0].prompt_tokens
    return result


def _fate_of_an_agents_prompt(
    connection: Connection, calibration: Calibration, context: int | None
) -> Literal["fits", "refused", "silently_truncated"] | None:
    """Return what the server would do with a prompt of an agent's size.

    On Ollama this follows from the loaded context, since it would take long to read even the part that it keeps.
    """
    if context is None or context > AGENT_TOKENS:
        return "fits" if context else None
    if isinstance(connection.client, Ollama):
        return "refused" if connection.model.refuses_overflow else "silently_truncated"
    if connection.paid:
        return None
    try:
        reply = connection.chat([Trial(connection, calibration).fresh_prompt(AGENT_TOKENS), prompts.QUESTION])
    except LabError as error:
        return "refused" if isinstance(error, Overflow) else None
    return "fits" if (reply.prompt_tokens or 0) > 0.9 * AGENT_TOKENS else "silently_truncated"
