"""An audit done again on the prompts as a server renders them and, in a replay, as it reads them."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace

from labutils import prompts
from labutils.clients.allowance import ask_for_allowance
from labutils.clients.base import Client, Rendered
from labutils.clients.openai import OpenAI
from labutils.common.consent import agreed
from labutils.common.errors import LabError, Overflow, Refused
from labutils.common.progress import progress_bar
from labutils.measure.calibration import count_tokens
from labutils.measure.trial import Trial
from labutils.runs.description import endpoint_name
from labutils.servers import machine, memory
from labutils.servers.connection import Connection
from labutils.servers.retries import with_retries
from labutils.servers.server import ServerOptions, open_connection
from labutils.traffic.audit import causes
from labutils.traffic.audit.auditor import Audit, Turn
from labutils.traffic.audit.chat_template import Template, compare_prompts, rough_tokens, tiny_chat
from labutils.traffic.audit.conversations import Request
from labutils.traffic.audit.server_caches import RecentPrompts, SlotAndShelf
from labutils.traffic.audit.server_misses import MissSpotter

Cache = RecentPrompts | SlotAndShelf
CLOSE = 0.02  # of the prompt


def audit_on_server(audit: Audit, options: ServerOptions, replay: bool) -> None:
    """Revise the audit's turns with the prompts as this server renders them and, with `replay`, by sending them."""
    with ExitStack() as stack:
        connection = stack.enter_context(open_connection(options, lambda client: _recorded_model(audit, client)))
        connection.pinned = replay
        server = endpoint_name(connection.server, connection.model)
        _ask_before_sending_away(connection, options.yes)
        if replay and connection.paid:
            connection.allowance = stack.enter_context(ask_for_allowance(_token_limit(audit), options.yes))
        renders = connection.render(tiny_chat()) is not None
        if not (renders or replay):
            raise LabError(f"{server} does not show its rendered prompts. Add --replay, or leave --host out.")
        trial, new_cache = _prepare_replay(audit, connection) if replay else (None, lambda: RecentPrompts(1))
        bar = stack.enter_context(progress_bar(total=len(audit.turns), unit=" requests", disable=None))

        def revise(requests: list[Request]) -> None:
            connection.alone(lambda: _revise_recording(audit, requests, connection, trial, new_cache(), bar.update))

        for requests in audit.recordings:
            revise(requests)
        audit.replayed = replay
        if renders:
            audit.layout = f"Prompts are compared as {server} renders them."
        audit.notices += _notices(audit, connection, trial)


def _notices(audit: Audit, connection: Connection, trial: Trial | None) -> Iterator[str]:
    if connection.model.builtin:
        yield (
            "This is the built-in model, a tiny untrained one. Its template, tokens and seconds are not a real "
            "model's; name yours with --model."
        )
    if trial is None:
        return
    if connection.local and trial.watch.stop().busy(machine.cores()):
        yield "Other programs were busy, so the seconds may be off. Close them and replay again."
    close = [
        abs(turn.cached_predicted - turn.cached_reported) <= CLOSE * turn.prompt_tokens
        for turn in audit.turns
        if turn.cached_predicted is not None and turn.cached_reported is not None
    ]
    if close:
        yield (
            f"The predicted cached count was within {CLOSE:.0%} of the prompt of the reported one in "
            f"{sum(close)} of {len(close)} requests."
        )


def _recorded_model(audit: Audit, client: Client) -> str | None:
    """Return the model of the recording's longest request, if this server has it."""
    name = max(audit.turns, key=lambda turn: turn.prompt_tokens).model
    if isinstance(client, OpenAI):
        return name if name in client.model_names() else None
    return name if name and client.model_info(name) else None


def _ask_before_sending_away(connection: Connection, yes: bool) -> None:
    if not connection.local:
        destination = "Ollama's cloud" if connection.model.cloud else connection.address.hostname
        print(f"This sends the recorded prompts, with any code and files in them, to {destination}.", file=sys.stderr)
        if not (yes or agreed("Send them?")):
            raise LabError("No prompt was sent. Add --yes to go ahead, or use a server on this machine.")


def _token_limit(audit: Audit) -> int:
    """Return the most tokens that a replay sends.

    The last term is there because a request is let through only if there is room for a token in each of its bytes.
    """
    largest = max(request.prompt.size for requests in audit.recordings for request in requests)
    return sum(turn.prompt_tokens for turn in audit.turns) * 4 // 3 + 4_000 + 2 * largest


def _prepare_replay(audit: Audit, connection: Connection) -> tuple[Trial, Callable[[], Cache]]:
    """Size the context for the recording. Return the trial, and a maker of the cache model that suits the server."""
    calibration = with_retries(lambda: count_tokens(connection, article=False))
    largest = max((request.prompt for requests in audit.recordings for request in requests), key=lambda p: p.size)
    text = "".join(part.printed for part in largest.parts)
    sample = "".join(text[at : at + 25] for at in range(0, len(text), max(25, len(text) // 20)))
    counted = with_retries(lambda: connection.chat([prompts.nonce() + sample, prompts.QUESTION])).prompt_tokens or 0
    tokens = round(largest.size * (counted - calibration.sizer.smallest) / max(1, len(sample.encode())))
    limit, cause = memory.fit_prompt(connection.model, connection.room, round(1.3 * tokens) + 512)
    if limit < 0.7 * tokens:
        raise LabError(f"The longest prompt, about {tokens:,} tokens, does not fit {connection.model.name}: {cause}.")
    connection.context = memory.context_for(limit, connection.model)
    trial = Trial(connection, calibration)

    def returns_to_a_hit() -> bool:
        trial.frees_memory = False
        first, other = trial.fresh_prompt(300), trial.fresh_prompt(300)
        *_, again = (trial.ask("probe", system, prompts.QUESTION) for system in (first, other, first))
        trial.frees_memory = True
        return connection.model.stores_prompts if again.cached_reported is None else again.cached_reported > 150

    if not with_retries(returns_to_a_hit):
        return trial, lambda: RecentPrompts(1)
    if connection.model.engine == "llama-server":
        return trial, SlotAndShelf
    return trial, lambda: RecentPrompts(10)


def _revise_recording(
    audit: Audit,
    requests: list[Request],
    connection: Connection,
    trial: Trial | None,
    cache: Cache,
    done: Callable[[], object],
) -> None:
    template, misses = Template(connection), MissSpotter()
    if trial:
        trial.get_ready(cold=True)
    last_needed_by = {request.compared_with.index: request.index for request in requests if request.compared_with}
    held: dict[int, Rendered | None] = {}
    for request in requests:
        turn, basis = audit.turns[request.index], request.compared_with
        try:
            rendered = held[request.index] = template.render(request.prompt)
            tokens = rough_tokens(request.prompt, rendered)
            turn.sized_by = "counted" if rendered and rendered.tokens else "estimated"
            if trial:
                sample = trial.send("replay", template.chat(request.prompt), tokens, 0)
                turn.set_reply(sample.reply, streamed=True)
                if connection.model.engine == "mlx":  # its timer leaves out the work of a hit
                    turn.seconds = sample.reply.wait_s
                turn.cached_reported, turn.truncated = sample.cached_reported, False
                if turn.sized_by == "estimated" and sample.prompt_source == "reported":
                    tokens, turn.sized_by = sample.prompt_tokens, "scaled"
            else:  # what the agent's own server said belongs to other tokens
                turn.cached_reported = None
        except Overflow:
            raise LabError(f"Request {turn.index} is longer than the server's context. Give it a larger one.") from None
        except Refused as error:
            raise LabError(f"Request {turn.index} ({turn.file}, line {turn.line}): {error}") from None
        kept = 0.0
        if basis:
            old_rendered = held[basis.index]
            change = compare_prompts(basis.prompt, request.prompt, old_rendered, rendered)
            kept = change.kept
            if request.predecessor and old_rendered and rendered:
                _correct_for_template(turn, request, template, old_rendered, rendered, change.breaks)
        turn.set_sizes(tokens, audit.turns[basis.index].prompt_tokens if basis else 0, kept)
        if trial:
            turn.server_lost = misses.spot(turn)
            if rendered:
                turn.cached_predicted = round(tokens * cache.serve(rendered.units) / len(rendered.units))
        held = {index: prompt for index, prompt in held.items() if last_needed_by.get(index, -1) > request.index}
        done()


def _correct_for_template(
    turn: Turn, request: Request, template: Template, old_rendered: Rendered, rendered: Rendered, breaks: bool
) -> None:
    """Correct the turn, since a template can break what the requests kept, and leave out what they changed."""
    assert request.predecessor is not None
    old, new = request.predecessor.prompt, request.prompt
    if turn.cause == "effort":
        switched = replace(old, effort=new.effort, level=new.level, template_settings=new.template_settings)
        if template.render(switched) == old_rendered:  # so any break has another cause
            old = switched
            turn.set_change(old, new, request.after_summary)
    at_the_very_end = old.parts[:-1] == new.parts[: len(old.parts) - 1] and old.effort == new.effort
    if not breaks:
        if rendered.text.startswith(old_rendered.text) or not at_the_very_end:
            turn.set_change(new, new)
    elif turn.cause is None:
        turn.outcome, turn.cause, turn.where = "break", "template", "rendered prompt"
        turn.before, turn.after = causes.excerpts(old_rendered.text, rendered.text)
