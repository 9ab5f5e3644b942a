"""`labutils check`: is the prompt cache working on this server and model?"""

import sys
import time
from contextlib import ExitStack, redirect_stdout
from statistics import median
from typing import Literal

import msgspec

from labutils import machine, memory, prompts, wording
from labutils.attempts import alone
from labutils.calibration import count_tokens
from labutils.clients import Ollama, ServerInfo
from labutils.clients.ollama import version_of
from labutils.errors import LabError, Overflow
from labutils.prompts import QUESTION
from labutils.rig import Rig
from labutils.schema import Calibration, Sample
from labutils.session import Access, Session, open_session
from labutils.stats import CLEAR_HIT, estimate, written
from labutils.trial import HOSTED_PAUSE_S, Trial
from labutils.watch import Conditions, Watch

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

_FLAGS = {"vllm": "--enable-prompt-tokens-details", "sglang": "--enable-cache-report"}


class Result(msgspec.Struct, kw_only=True):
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


def run_check(access: Access, named: str | None, as_json: bool) -> bool:
    """Print the result. True only if the cache works."""
    try:
        with redirect_stdout(sys.stderr), open_session(access) as session:
            result = check(session, access, named)
    except LabError as error:
        if as_json:
            print(msgspec.json.encode(Result(verdict="cannot_tell", reason=str(error))).decode())
        raise
    print(msgspec.json.encode(result).decode() if as_json else in_words(result, session.client.server))
    return result.verdict == "working"


def check(session: Session, access: Access, named: str | None) -> Result:
    client = session.client
    loaded = client.running_models() if isinstance(client, Ollama) else []
    running = [name for name in loaded if client.model_info(name)]  # not an editor's model for embeddings
    model = session.choose("main", named or (running[0] if len(running) == 1 else None), access.download)
    paid, local = session.is_paid(model), session.is_local(model)
    # A model that is loaded already has shown that it fits.
    memory.fit_prompt(model, None if session.names["main"] in running else session.room(model), 2_000)
    # The server's own defaults throughout: they are what an agent gets.
    rig = Rig(client, session.names["main"], model, context=0, pinned=False, local=local)
    with ExitStack() as stack:
        if local:
            stack.enter_context(machine.only_measurement(wait=False))
        if paid:
            rig.allowance = stack.enter_context(access.confirm_cost(HOSTED_LIMIT))
        print(f"Checking {model.name} ...", flush=True)
        calibration = alone(rig, lambda: count_tokens(rig, article=False), PATIENCE_S)
        # On MLX the loaded context is only advice, and the model's own is the limit.
        limited_at_load = isinstance(client, Ollama) and model.engine != "mlx"
        context = client.loaded_context(rig.name) if limited_at_load else model.context
        rig.context = context or (HOSTED_CONTEXT if paid else memory.MIN_CONTEXT)
        samples, conditions = alone(rig, lambda: _send_rounds(rig, calibration), PATIENCE_S)
        if local and conditions.busy(machine.cores()) and rig.wait_for_calm(Watch()):
            samples, conditions = alone(rig, lambda: _send_rounds(rig, calibration), PATIENCE_S)
        result = _judge(samples, calibration, wording.may_be_hosted(client.server, model))
        result.agent_prompt = _agent_prompt(rig, calibration, context, paid)
    result.server = wording.server_name(client.server.kind, client.server.version)
    result.server += ", started for this check" if session.location == "private" else ""
    result.model, result.default_context = model.name, context
    if model.instead_of:
        result.warnings.append(
            f"{model.instead_of} is not installed, so this is the built-in model. Name yours with --model."
        )
    if local and conditions.busy(machine.cores()):
        result.warnings.append("Other programs were busy, so the speedup may be off. Close them and check again.")
    return result


def _send_rounds(rig: Rig, calibration: Calibration) -> tuple[list[Sample], Conditions]:
    known = calibration.replies[-2]  # its longest cold read
    speed = (known.prompt_tokens or 0) / calibration.seconds(known)
    tokens = HOSTED_TOKENS if rig.allowance else max(SHORTEST, min(LONGEST, round(speed * COLD_READ_S)))
    tokens = min(tokens, memory.largest_prompt(rig.context))
    trial = Trial(rig, calibration)
    trial.frees_memory = False  # an unload would forget the first conversation
    for number in range(ROUNDS):
        system = trial.fresh_prompt(tokens)
        trial.ask("cold", system, QUESTION, round=number)
        if rig.allowance:
            time.sleep(0 if rig.local else HOSTED_PAUSE_S)
            trial.ask("repeated", system, QUESTION, round=number)
        else:
            trial.ask_hits("repeated", system, QUESTION, round=number)
    trial.ask("other", trial.fresh_prompt(tokens), QUESTION)
    trial.ask("return", system, QUESTION)
    trial.ask("head edit", f"X{system}", QUESTION)
    conditions = trial.finish()
    return [sample for sample in trial.samples if not sample.left_out], conditions


def _judge(samples: list[Sample], calibration: Calibration, may_be_hosted: bool) -> Result:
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
    timed, time_speaks = calibration.has_timer, calibration.time_speaks(cold_s)

    def hit(sample: Sample) -> bool | None:
        faster = cold_s / seconds(sample)
        by_time = None if not time_speaks or CLEAR_MISS <= faster < CLEAR_HIT else faster >= CLEAR_HIT
        if sample.cached_reported is None:
            return by_time
        by_count = sample.cached_reported > sample.prompt_tokens / 2
        # A hosted API's queue can hide a hit from the caller's clock. Any other disagreement is left open.
        return by_count if by_time in (None, by_count) or (by_count and not timed) else None

    hits = [hit(sample) for sample in repeats]
    counted = any(sample.cached_reported is not None for sample in repeats)
    if hits.count(True) > ROUNDS / 2 and False not in hits:
        result = Result(verdict="working", reason="A repeated prompt is not read again.")
        head = hit(case("head edit")[0])
        result.head_edit_breaks = None if head is None else not head
        result.survives_other_conversation = hit(case("return")[0])
    elif hits.count(False) > ROUNDS / 2 and True not in hits:
        if may_be_hosted and not timed:
            reason = f"A repeated prompt of {colds[0].prompt_tokens:,} tokens was read again. {wording.HOSTED_RULES}"
            result = Result(verdict="cannot_tell", reason=reason)
        else:
            advice = "Look for a setting that turns caching off or unloads the model, or a proxy that changes requests."
            result = Result(verdict="not_working", reason=f"A repeated prompt is read again in full. {advice}")
    elif counted or time_speaks:
        result = Result(verdict="cannot_tell", reason="The signals disagree. Check again when the server is idle.")
    else:
        reason = "The server reports no count and no timer, and its wait hardly depends on the prompt."
        result = Result(verdict="cannot_tell", reason=reason)
    result.speedup, result.speedup_low, result.speedup_high = speedup.value, speedup.low, speedup.high
    result.clock = "server" if timed else "caller"
    result.reports_cached_tokens, result.prompt_tokens = counted, colds[0].prompt_tokens
    return result


def _agent_prompt(
    rig: Rig, calibration: Calibration, context: int | None, paid: bool
) -> Literal["fits", "refused", "silently_truncated"] | None:
    """Ollama is judged by its loaded context, since it would take long to read even the part that it keeps."""
    if context is None or context > AGENT_TOKENS:
        return "fits" if context else None
    if isinstance(rig.client, Ollama):
        return "refused" if rig.model.refuses_overflow else "silently_truncated"
    if paid:
        return None
    try:
        reply = rig.chat([Trial(rig, calibration).fresh_prompt(AGENT_TOKENS), prompts.QUESTION])
    except LabError as error:
        return "refused" if isinstance(error, Overflow) else None
    return "fits" if (reply.prompt_tokens or 0) > 0.9 * AGENT_TOKENS else "silently_truncated"


def _how_to_get_counts(server: ServerInfo) -> str:
    if server.kind in _FLAGS:
        return f"Start the server with {_FLAGS[server.kind]}."
    if server.kind.startswith("ollama") and version_of(server) < (0, 33, 3):
        return "Ollama reports them from version 0.33.3."
    return "mlx-lm reports them from version 0.31.0." if server.kind == "mlx-lm" else "No switch for it is known."


def in_words(result: Result, server: ServerInfo) -> str:
    def answer(value: bool | None, yes: str, no: str) -> str:
        return "cannot be told" if value is None else yes if value else no

    verdict = {"working": "The cache is working.", "not_working": "The cache is NOT working."}
    clock = "the server's prefill timer" if result.clock == "server" else "time to first token"
    speedups = [written(value or 0, "×") for value in (result.speedup, result.speedup_low, result.speedup_high)]
    raise_it = "Raise OLLAMA_CONTEXT_LENGTH" if server.kind.startswith("ollama") else "Raise it"
    context = f"the context is {result.default_context or 0:,} tokens"
    agent = {
        "fits": "fits",
        "refused": f"is refused with an error: {context}. {raise_it}.",
        "silently_truncated": f"would be SILENTLY CUT: {context}. {raise_it}.",
        None: "cannot be told: the server does not give its context",
    }
    rows = {
        "Server and model": f"{result.server}; {result.model}",
        f"Repeating {result.prompt_tokens:,} tokens": "{} as fast (range {} to {}), by ".format(*speedups) + clock,
        "Cached-token counts": answer(
            result.reports_cached_tokens, "reported", f"not reported. {_how_to_get_counts(server)}"
        ),
        f"An agent's {AGENT_TOKENS:,} tokens": agent[result.agent_prompt],
    }
    if result.verdict == "working":
        rows["One character at the head"] = answer(
            result.head_edit_breaks, "loses the cache", "keeps most of the cache"
        )
        rows["Another conversation between"] = answer(
            result.survives_other_conversation,
            "the cache survives",
            "the cache is lost, so titles and sub-agents cost a full read",
        )
    headline = f"{verdict.get(result.verdict, 'Whether the cache works cannot be told.')} {result.reason}"
    return "\n".join([headline, *(f"  {name + ':':<31}{value}" for name, value in rows.items()), *result.warnings])
