"""An audit done again on the prompts as a server renders them and, in a replay, as it reads them."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace

import msgspec

from labutils import prompts
from labutils.clients.allowance import ask_for_allowance
from labutils.clients.base import Client, Rendered
from labutils.clients.openai import OpenAI
from labutils.clients.usage import Json
from labutils.common.consent import agreed
from labutils.common.errors import LabError, Overflow, Refused
from labutils.common.progress import progress_bar
from labutils.measure.calibration import count_tokens
from labutils.measure.trial import Trial
from labutils.runs.description import endpoint_name
from labutils.runs.server_facts import Reply
from labutils.servers import machine, memory
from labutils.servers.connection import Connection
from labutils.servers.other_programs import LoadWatch
from labutils.servers.retries import with_retries
from labutils.servers.server import ServerOptions, open_connection
from labutils.traffic.audit import causes, layouts
from labutils.traffic.audit.auditor import Audit
from labutils.traffic.audit.chat_template import Template, compare_prompts, tiny_chat
from labutils.traffic.audit.server.caches import RecentPrompts, SlotAndShelf
from labutils.traffic.audit.server.providers import providers
from labutils.traffic.audit.steps import Step
from labutils.traffic.record.upstream import Upstream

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
        new_cache, watch = _prepare_replay(audit, connection) if replay else None, LoadWatch()
        bar = stack.enter_context(progress_bar(total=len(audit.turns), unit=" requests", disable=None))

        def revise(steps: list[Step]) -> None:
            connection.alone(lambda: _Revision(connection, steps, new_cache, watch).run(bar.update))

        for steps in audit.steps:
            revise(steps)
        was_cut = any(turn.truncated for turn in audit.turns)
        audit.weigh()
        if was_cut and not any(turn.truncated for turn in audit.turns):
            audit.notices.append("THE RECORDED SERVER TRUNCATED prompts. The replay had a larger context, and did not.")
        audit.replayed = replay
        if renders:
            audit.layout = f"Prompts are compared as {server} renders them."
        audit.notices += _notices(audit, connection, watch if replay else None)


def _notices(audit: Audit, connection: Connection, watch: LoadWatch | None) -> Iterator[str]:
    if connection.model.builtin:
        yield (
            "This is the built-in model, a tiny untrained one. Its template, tokens and seconds are not a real "
            "model's; name yours with --model."
        )
    if watch is None:
        return
    if connection.local and watch.stop().busy(machine.cores()):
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
    largest = max(step.request.prompt.size for steps in audit.steps for step in steps)
    return sum(turn.prompt_tokens for turn in audit.turns) * 4 // 3 + 4_000 + 2 * largest


def _prepare_replay(audit: Audit, connection: Connection) -> Callable[[], Cache]:
    """Size the context for the recording. Return a maker of the cache model that suits the server."""
    calibration = with_retries(lambda: count_tokens(connection, article=False))
    largest = max((step.request.prompt for steps in audit.steps for step in steps), key=lambda p: p.size)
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
        return lambda: RecentPrompts(1)
    if connection.model.engine == "llama-server":
        return SlotAndShelf
    return lambda: RecentPrompts(10)


class _Revision:
    """One pass over one recording. With `new_cache` it is a replay, and otherwise the prompts are only rendered."""

    def __init__(
        self, connection: Connection, steps: list[Step], new_cache: Callable[[], Cache] | None, watch: LoadWatch
    ) -> None:
        self._connection, self._steps, self._watch = connection, steps, watch
        self._template, self._cache = Template(connection), new_cache() if new_cache else None
        self._is_ollama = connection.server.kind == "ollama"
        self._others: dict[str, Connection] = {}
        models = {step.shown.model for step in steps}
        if self._cache and self._is_ollama and connection.name in models:  # so each side request can go to its own
            for name in models - {connection.name}:
                if (info := connection.client.model_info(name)) and not info.cloud:
                    self._others[name] = replace(connection, name=name, model=info)
        # Such loads of the model would pass for the work of another program.
        self._causes_loads = bool(self._others) or any(step.shown.ollama_settings for step in steps)

    def run(self, done: Callable[[], object]) -> None:
        last_needed_by = {step.basis: step.facts.index for step in self._steps if step.basis}
        held: dict[Step, Rendered | None] = {}
        # Rendering comes first, as on Ollama it would load the model with other options than the next request's.
        for step in self._steps:
            with _naming(step):
                held[step] = self._template.render(step.request.prompt)
            self._compare(step, held)
            held = {each: prompt for each, prompt in held.items() if last_needed_by.get(each, -1) > step.facts.index}
            if self._cache is None:
                done()
        if self._cache is None:
            return
        self._send(self._connection, tiny_chat() | self._settings(self._steps[0]))  # to load the model
        for step in self._steps:
            with _naming(step):
                self._replay(step)
            done()

    def _compare(self, step: Step, held: dict[Step, Rendered | None]) -> None:
        rendered, basis = held[step], step.basis
        if rendered is None:
            return
        step.rendered_tokens = len(rendered.tokens) if rendered.tokens else None
        if self._cache and step.shown.model not in self._others:
            step.predicted_share = self._cache.serve(rendered.units) / len(rendered.units)
        if basis is None or (old_rendered := held[basis]) is None:
            return
        overlap = compare_prompts(basis.request.prompt, step.request.prompt, old_rendered, rendered)
        step.kept, step.rendered = overlap.kept * basis.size, True
        if step.follows:
            step.change = self._rendered_change(step, basis, old_rendered, rendered, overlap.breaks)

    def _rendered_change(
        self, step: Step, basis: Step, old_rendered: Rendered, rendered: Rendered, breaks: bool
    ) -> causes.Change | None:
        """Return the change. A template can break what the requests kept, and leave out what they changed."""
        old, new = basis.request.prompt, step.request.prompt
        if old.effort != new.effort:
            switched = replace(old, effort=new.effort, level=new.level, template_settings=new.template_settings)
            if self._template.render(switched) == old_rendered:  # so any break has another cause
                old = switched
        change = causes.change_between(old, new, step.request.after_summary)
        if not breaks:
            at_the_very_end = old.parts[:-1] == new.parts[: len(old.parts) - 1] and old.effort == new.effort
            return change if at_the_very_end and not rendered.text.startswith(old_rendered.text) else None
        if change:
            return change
        detail = "thinking" if layouts.ends_a_thinking_turn(old, new) else None
        detail = "late_system" if layouts.adds_system_message(old, new) else detail
        return causes.Change("template", "rendered prompt", *causes.excerpts(old_rendered.text, rendered.text), detail)

    def _settings(self, step: Step) -> Json:
        """Return the recorded options that bear on the cache, where this server takes them."""
        if self._is_ollama:
            return step.shown.ollama_settings
        names = ("prompt_cache_key", "cache_salt", "cache_prompt")
        return {name: msgspec.json.decode(value) for name, value in step.shown.options.items() if name in names}

    def _send(self, connection: Connection, chat: Json) -> Reply:
        # With a recorded context, we are an ordinary client, whose prompt may be cut.
        connection.pinned = connection is self._connection and "num_ctx" not in chat.get("options", {})
        with self._connection.unwatched() if self._causes_loads else nullcontext():
            reply = connection.chat(chat)
        self._connection.pinned = True
        self._watch.find_server()
        return reply

    def _replay(self, step: Step) -> None:
        connection = self._others.get(step.shown.model, self._connection)
        sent = time.time()
        reply = self._send(connection, self._template.chat(step.request.prompt) | self._settings(step))
        if connection.model.engine == "mlx":  # its timer leaves out the work of a hit
            reply.prefill_s = None
        if connection is self._connection:
            step.shown = replace(step.shown, model=connection.name)
        kind = connection.server.kind.removesuffix("-v1") if connection.local else "hosted"
        step.server = Upstream(kind=kind, version=connection.server.version, stepped=connection.model.stepped)
        step.provider = providers().get(kind, providers()["unknown"])
        step.reply, step.sent_s = reply, sent
        step.facts.failed = step.facts.cancelled = False


@contextmanager
def _naming(step: Step) -> Iterator[None]:
    turn = step.facts
    try:
        yield
    except Overflow:
        raise LabError(f"Request {turn.index} is longer than the server's context. Give it a larger one.") from None
    except Refused as error:
        raise LabError(f"Request {turn.index} ({turn.file}, line {turn.line}): {error}") from None
