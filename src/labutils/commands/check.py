"""`labutils check`: says whether the prompt cache works on a server and model."""

import argparse
import sys
from contextlib import redirect_stdout

import msgspec

from labutils.common.errors import LabError
from labutils.measure.cache_check import AGENT_TOKENS, CheckResult, check_cache, loaded_model
from labutils.runs.server_facts import ServerInfo, version_of
from labutils.servers.server import ServerOptions, open_connection
from labutils.stats import format_quantity

_FLAGS = {"vllm": "--enable-prompt-tokens-details", "sglang": "--enable-cache-report"}


def run(options: argparse.Namespace) -> int:
    """Exit with 0 only if the cache works."""
    try:
        with (
            redirect_stdout(sys.stderr),
            open_connection(ServerOptions.parsed_from(options), loaded_model) as connection,
        ):
            result = check_cache(connection, options.yes)
    except LabError as error:
        if options.json:
            print(msgspec.json.encode(CheckResult(verdict="cannot_tell", reason=str(error))).decode())
        raise
    print(msgspec.json.encode(result).decode() if options.json else _format_result(result, connection.server))
    return 0 if result.verdict == "working" else 1


def _how_to_get_counts(server: ServerInfo) -> str:
    if server.kind in _FLAGS:
        return f"Start the server with {_FLAGS[server.kind]}."
    if server.kind.startswith("ollama") and version_of(server) < (0, 33, 3):
        return "Ollama reports them from version 0.33.3."
    return "mlx-lm reports them from version 0.31.0." if server.kind == "mlx-lm" else "No switch for it is known."


def _format_result(result: CheckResult, server: ServerInfo) -> str:
    def answer(value: bool | None, yes: str, no: str) -> str:
        return {True: yes, False: no, None: "cannot be told"}[value]

    verdict = {"working": "The cache is working.", "not_working": "The cache is NOT working."}
    clock = "the server's prefill timer" if result.clock == "server" else "time to first token"
    speedups = [format_quantity(value or 0, "×") for value in (result.speedup, result.speedup_low, result.speedup_high)]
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
