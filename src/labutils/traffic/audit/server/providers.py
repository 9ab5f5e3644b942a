"""Which kind of server answered a request, and its rules from providers.toml."""

import re
from functools import cache
from pathlib import Path
from typing import Literal

import msgspec

from labutils.traffic.record.recordings import Exchange
from labutils.traffic.record.request_settings import is_native


class Provider(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    name: str
    kind: str = ""
    models: str | None = None
    hosted: bool = False
    may_truncate: bool = False
    lifetime_s: float | None = None
    minimum: int = 0
    largest_minimum: int = 0
    needs_markers: bool = False
    look_back: int | None = None
    tools: Literal["first"] | None = None
    ignores: tuple[str, ...] = ()
    options: tuple[str, ...] = ()
    least_shared: float = 0.0
    sources: tuple[str, ...] = ()


@cache
def providers() -> dict[str, Provider]:
    table = msgspec.toml.decode(Path(__file__).with_suffix(".toml").read_bytes(), type=dict[str, Provider])
    return {kind: msgspec.structs.replace(provider, kind=kind) for kind, provider in table.items()}


@cache
def _kind_of_model(model: str) -> str | None:
    return next((kind for kind, each in providers().items() if each.models and re.search(each.models, model)), None)


def provider_of(exchange: Exchange, model: str) -> Provider:
    """Go by what the recorder learnt, then by the shape of the exchange, then by the model's name."""
    kind = exchange.server.kind if exchange.server else "unknown"
    fields = exchange.reply.fields if exchange.reply else {}
    if kind == "unknown" and (is_native(exchange.path) or (exchange.request and exchange.request.options)):
        kind = "ollama"
    elif kind == "unknown" and "timings.prompt_n" in fields:
        kind = "llama-server"
    elif kind in ("unknown", "hosted"):
        bills_writes = "usage.cache_creation_input_tokens" in fields and "usage.input_tokens" in fields
        kind = _kind_of_model(model.lower()) or ("anthropic" if bills_writes else kind)
    return providers().get(kind, providers()["unknown"])
