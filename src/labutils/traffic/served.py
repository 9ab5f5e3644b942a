"""An audit done again on the prompts as a server renders them and, in a replay, as it reads them."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

from tqdm import tqdm

from labutils import machine, memory, prompts, wording
from labutils.attempts import alone, with_retries
from labutils.calibration import count_tokens
from labutils.clients import ModelInfo, OpenAI
from labutils.clients.base import Rendered
from labutils.consent import agreed
from labutils.errors import LabError, Overflow, Refused
from labutils.rig import Rig
from labutils.session import Access, Session, open_session
from labutils.traffic import causes, sender
from labutils.traffic.audit import Audit, Turn
from labutils.traffic.caches import RecentPrompts, SlotAndShelf
from labutils.traffic.misses import MissSpotter
from labutils.traffic.threads import Request
from labutils.trial import Trial

Cache = RecentPrompts | SlotAndShelf
CLOSE = 0.02  # of the prompt


def on_server(audit: Audit, access: Access, named: str | None, replay: bool) -> None:
    with ExitStack() as stack:
        session = stack.enter_context(open_session(access))
        model = session.choose("main", named or _recorded_model(audit, session), access.download)
        server = wording.endpoint_name(session.client.server, model)
        _ask_first(session, model, access)
        rig = Rig(session.client, session.names["main"], model, memory.MIN_CONTEXT, pinned=replay)
        if replay and session.is_paid(model):
            rig.allowance = stack.enter_context(access.confirm_cost(_token_limit(audit)))
        renders = rig.render(sender.tiny_chat()) is not None
        if not (renders or replay):
            raise LabError(f"{server} does not show its rendered prompts. Add --replay, or leave --host out.")
        trial, new_cache = _prepare(audit, session, rig) if replay else (None, lambda: RecentPrompts(1))
        with tqdm(total=len(audit.turns), unit=" requests", leave=False, disable=None) as bar:
            for requests in audit.recordings:
                alone(rig, lambda: _go_through(audit, requests, rig, trial, new_cache(), bar.update))  # noqa: B023
        audit.replayed = replay
        audit.layout = f"Prompts are compared as {server} renders them." if renders else audit.layout
        if model.builtin:
            audit.notices.append(
                "This is the built-in model, a tiny untrained one. Its template, tokens and seconds are not a real "
                "model's; name yours with --model."
            )
        if trial and session.is_local(model) and trial.watch.stop().busy(machine.cores()):
            audit.notices.append("Other programs were busy, so the seconds may be off. Close them and replay again.")
        if both := [
            turn for turn in audit.turns if replay and None not in (turn.cached_predicted, turn.cached_reported)
        ]:
            close = sum(
                abs((t.cached_predicted or 0) - (t.cached_reported or 0)) <= CLOSE * t.prompt_tokens for t in both
            )
            audit.notices.append(
                f"The predicted cached count was within {CLOSE:.0%} of the prompt of the reported one in "
                f"{close} of {len(both)} requests."
            )


def _recorded_model(audit: Audit, session: Session) -> str | None:
    name = max(audit.turns, key=lambda turn: turn.prompt_tokens).model
    if isinstance(session.client, OpenAI):
        return name if name in session.client.served_models() else None
    return name if name and session.client.model_info(name) else None


def _ask_first(session: Session, model: ModelInfo, access: Access) -> None:
    if not session.is_local(model):
        whither = "Ollama's cloud" if model.cloud else session.client.http.endpoint.hostname
        print(f"This sends the recorded prompts, with any code and files in them, to {whither}.", file=sys.stderr)
        if not (access.yes or agreed("Send them?")):
            raise LabError("No prompt was sent. Add --yes to go ahead, or use a server on this machine.")


def _token_limit(audit: Audit) -> int:
    """A request is let through only if there is room for a token in each of its bytes, hence the last term."""
    largest = max(request.prompt.size for requests in audit.recordings for request in requests)
    return sum(turn.prompt_tokens for turn in audit.turns) * 4 // 3 + 4_000 + 2 * largest


def _prepare(audit: Audit, session: Session, rig: Rig) -> tuple[Trial, Callable[[], Cache]]:
    """Learns how dense the recording's text is, to pick a context for it, and whether a displaced prompt is kept."""
    calibration = with_retries(lambda: count_tokens(rig, article=False))
    largest = max((request.prompt for requests in audit.recordings for request in requests), key=lambda p: p.size)
    text = "".join(block.printed for block in largest.blocks)
    sample = "".join(text[at : at + 25] for at in range(0, len(text), max(25, len(text) // 20)))
    counted = with_retries(lambda: rig.chat([prompts.nonce() + sample, prompts.QUESTION])).prompt_tokens or 0
    tokens = round(largest.size * (counted - calibration.sizer.smallest) / max(1, len(sample.encode())))
    limit, cause = memory.fit_prompt(rig.model, session.room(rig.model), round(1.3 * tokens) + 512)
    if limit < 0.7 * tokens:
        raise LabError(f"The longest prompt, about {tokens:,} tokens, does not fit {rig.model.name}: {cause}.")
    rig.context = memory.context_for(limit, rig.model)
    trial = Trial(rig, calibration)

    def returns_to_a_hit() -> bool:
        trial.frees_memory = False
        first, other = trial.fresh_prompt(300), trial.fresh_prompt(300)
        *_, again = (trial.ask("probe", system, prompts.QUESTION) for system in (first, other, first))
        trial.frees_memory = True
        return rig.model.stores_prompts if again.cached_reported is None else again.cached_reported > 150

    if not with_retries(returns_to_a_hit):
        return trial, lambda: RecentPrompts(1)
    return trial, SlotAndShelf if rig.model.engine == "llama-server" else lambda: RecentPrompts(10)


def _go_through(
    audit: Audit, requests: list[Request], rig: Rig, trial: Trial | None, cache: Cache, done: Callable[[], object]
) -> None:
    template, misses = sender.Template(rig), MissSpotter()
    if trial:
        trial.get_ready(cold=True)
    needed = {basis.index: request.index for request in requests if (basis := request.compared_with)}
    held: dict[int, Rendered | None] = {}
    for request in requests:
        turn, basis = audit.turns[request.index], request.compared_with
        try:
            rendered = held[request.index] = template.render(request.prompt)
            tokens = sender.about(request.prompt, rendered)
            turn.sized_by = "counted" if rendered and rendered.tokens else "estimated"
            if trial:
                sample = trial.send("replay", template.chat(request.prompt), tokens, 0)
                turn.take(sample.reply, streamed=True)
                if rig.model.engine == "mlx":  # its timer leaves out the work of a hit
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
        if basis and rendered and (old := held[basis.index]):
            kept = sender.kept_share(old, rendered)
            if request.predecessor:
                _judge(turn, request, template, old, rendered)
        elif basis:
            kept = causes.difference(basis.prompt, request.prompt).kept_bytes / basis.prompt.size
        turn.size(tokens, audit.turns[basis.index].prompt_tokens if basis else 0, kept)
        if trial:
            turn.server_lost = misses.spot(turn)
            if rendered:
                turn.cached_predicted = round(tokens * cache.serve(rendered.units) / len(rendered.units))
        held = {index: prompt for index, prompt in held.items() if needed.get(index, -1) > request.index}
        done()


def _judge(turn: Turn, request: Request, template: sender.Template, old_rendered: Rendered, rendered: Rendered) -> None:
    """A template can break what the requests kept, and leave out what they changed."""
    assert request.predecessor is not None
    old, new = request.predecessor.prompt, request.prompt
    if turn.cause == "effort":
        switched = replace(old, effort=new.effort, level=new.level, template_settings=new.template_settings)
        if template.render(switched) == old_rendered:  # so any break has another cause
            turn.explain(old := switched, new, request.after_summary)
    at_the_very_end = old.blocks[:-1] == new.blocks[: len(old.blocks) - 1] and old.effort == new.effort
    if not sender.breaks(old_rendered, rendered):
        if rendered.text.startswith(old_rendered.text) or not at_the_very_end:
            turn.explain(new, new)
    elif turn.cause is None:
        turn.outcome, turn.cause, turn.where = "break", "template", "rendered prompt"
        turn.before, turn.after = causes.excerpts(old_rendered.text, rendered.text)
