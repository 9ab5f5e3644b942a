"""Runs an agent against a real server, and reads what its own log and display say about cached tokens."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from labutils.clients.base import Client
from labutils.clients.detect import client_for
from labutils.clients.ollama import Ollama
from labutils.common.errors import LabError, Truncated
from labutils.servers import builtin_model
from labutils.servers.private_server import private_ollama, running_llama_server
from labutils.traffic.agents.description import fill_in
from labutils.traffic.agents.driver import Driver
from labutils.traffic.agents.scenarios import Sitting
from labutils.traffic.agents.schema import Accounting, ServerKind
from labutils.traffic.agents.scripted_model import is_side_request
from labutils.traffic.record.proxy import recording

CONTEXT, TURNS = 65_536, 4


class _Step(msgspec.Struct):
    uncached: int
    cached: int


class _Books(msgspec.Struct):
    """What the description's `accounting` command prints."""

    steps: list[_Step]
    footer: str | None
    footer_source: str


@contextmanager
def _ollama(gguf: Path) -> Iterator[tuple[Client, str]]:
    with private_ollama() as address:
        client = client_for(address)
        assert isinstance(client, Ollama)
        recipe = {"template": builtin_model.GO_TEMPLATE, "parameters": {"num_ctx": CONTEXT}}  # /v1 takes no options
        try:
            model = client.create("agent", recipe, gguf.read_bytes())
            yield client, model
            if client.loaded_context(model) != CONTEXT:
                raise Truncated(f"Ollama did not load the model with a context of {CONTEXT:,} tokens.")
        finally:
            client.remove_created()


@contextmanager
def _llama_server(gguf: Path) -> Iterator[tuple[Client, str]]:
    """Serve the model on llama-server, which refuses a prompt that is too long, so that none is cut."""
    with running_llama_server(gguf, ["-c", str(CONTEXT), "--jinja"], gguf.with_suffix(".log")) as address:
        yield client_for(address), builtin_model.NAME


def account(driver: Driver, kind: ServerKind, file: Path) -> Accounting:
    title, serving = ("Ollama", _ollama) if kind == "ollama" else (kind, _llama_server)
    with serving(builtin_model.write(driver.scratch / "builtin.gguf")) as (client, model):
        driver.values["model"] = model
        with recording(client.http.address.url, file) as url:
            driver.converse(url, [Sitting([[]] * TURNS)])
    exchanges = map(json.loads, file.read_bytes().splitlines())
    steps = [exchange for exchange in exchanges if not is_side_request(exchange["request"], driver.agent.summary_sign)]
    replies = [step.get("reply") or {} for step in steps]
    # A token of the built-in model is at least a byte, so a shorter request cannot have been cut.
    if any(len(json.dumps(step["request"])) >= CONTEXT for step in steps):
        raise Truncated(f"A prompt may not have fitted into {CONTEXT:,} tokens.")
    books = msgspec.json.decode(driver.run(fill_in(driver.agent.accounting, driver.values), driver.env), type=_Books)
    if [step.uncached + step.cached for step in books.steps] != [reply.get("prompt_tokens") for reply in replies]:
        raise LabError("Its log and the recording disagree about the requests that were sent.")
    return Accounting(
        server=f"{title} {client.server.version}",
        kind=kind,
        requests=len(steps),
        server_reported_count=any(reply.get("cached_tokens") is not None for reply in replies),
        follow_up_input_tokens=sum(step.uncached + step.cached for step in books.steps[1:]),
        follow_up_cached_tokens=sum(step.cached for step in books.steps[1:]),
        footer=books.footer,
        footer_source=books.footer_source,
    )
