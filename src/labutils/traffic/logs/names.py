"""The names of clients and models that a report may print.

Such a cell can hold an address, a host or a project's name. So we print only words that we know, and number the rest.
"""

import re
from collections.abc import Callable

import pandas as pd

_PROGRAMS = {
    "Claude Code": r"claude[-_ ]?(code|cli)",
    "Codex": r"codex",
    "deepseek-harness": r"deepseek[-_ ]?harness|dsh",
    "OpenCode": r"open[-_ ]?code",
    "Kilo Code": r"kilo([-_ ]?code)?",
    "Qwen Code": r"qwen[-_ ]?code",
    "omp": r"omp|oh[-_ ]my[-_ ]pi",
    "Pi": r"pi",
    "Gemini CLI": r"gemini[-_ ]?cli",
    "Roo Code": r"roo[-_ ]?code",
    **{name: name for name in ["aider", "Cline", "Continue", "Copilot", "Crush", "Cursor", "Goose", "OpenClaw"]},
    **{name: name for name in ["OpenHands", "Windsurf", "Zed", "LiteLLM", "LangChain", "OpenAI", "Anthropic", "curl"]},
}
_FAMILIES = (
    "claude|gpt|o(?=\\d)|codex|gemini|gemma|qwen|qwq|llama|deepseek|glm|kimi|minimax|mistral|devstral|codestral|grok|phi"
    "|granite|nemotron|smollm|step|trinity|command|mimo"
)
_VARIANTS = (
    "opus|sonnet|haiku|codex|mini|nano|micro|small|medium|large|max|pro|plus|flash|lite|air|fast|turbo|oss|chat|code|coder"
    "|instruct|reasoner|thinking|next|preview|latest|cloud|free"
)
_VERSION = r"[a-z]?\d{1,3}[a-z]?|(20)?2\d[01]\d([0-3]\d)?|202\d"  # a size, a version or a date
_MODEL = re.compile(rf"(?<![a-z])({_FAMILIES})(?![a-z])[\d.]{{0,4}}([-_:. ]({_VARIANTS}|{_VERSION})(?![a-z\d]))*")


def program_name(client: str) -> str:
    """Return the program that a client cell or a User-Agent header names, without its version or anything after."""
    for name, pattern in _PROGRAMS.items():
        if re.match(rf"({pattern})(?![a-z@])", client, re.IGNORECASE):
            return name
    return re.split(r"/| \(", client)[0]


def _public_client(client: str) -> str | None:
    return name if (name := program_name(client)) in _PROGRAMS else None


def _public_model(model: str) -> str | None:
    found = _MODEL.search(model.lower().rpartition("/")[2])
    return found[0] if found else None


def with_public_names(turns: pd.DataFrame) -> pd.DataFrame:
    """Return the turns with their conversations numbered, and with only known names for their clients and models."""

    def renamed(column: pd.Series, public: Callable[[str], str | None], merges: bool) -> pd.Series:
        names: dict[str, str] = {}
        for number, private in enumerate(column.value_counts().index, 1):
            name = public(private) or f"{column.name} {number}"
            names[private] = name if merges or name not in names.values() else f"{name} ({number})"
        return column.map(names).astype(object)

    numbers = pd.Series(pd.factorize(turns.conversation)[0] + 1, turns.index)
    return turns.assign(
        conversation=numbers.astype(object).where(turns.conversation.notna(), None),
        client=renamed(turns.client, _public_client, merges=True),
        model=renamed(turns.model, _public_model, merges=False),
    )
