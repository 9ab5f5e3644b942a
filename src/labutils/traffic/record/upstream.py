"""What the recorder learns about the server behind it, and stores with each exchange."""

import re
from typing import Literal

import msgspec

from labutils.runs.server_facts import ServerInfo, version_of

_HOSTED = {
    "api.anthropic.com": "anthropic",
    "api.openai.com": "openai",
    "chatgpt.com": "openai",
    "api.deepseek.com": "deepseek",
}


class Layout(msgspec.Struct, frozen=True, omit_defaults=True):
    """Where a chat template prints each piece of a request. The defaults are assumed where no server tells."""

    tools: Literal["after system", "first", "last turn", "dropped"] = "after system"
    late_system: Literal["in place", "first", "dropped"] = "in place"  # a system message after the history has begun
    thinking: Literal["in place", "last turn", "dropped"] = "in place"  # the thinking of earlier replies


class Upstream(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """It never holds an address."""

    kind: str  # ollama, llama-server, anthropic, openai, deepseek, or hosted for any other on the internet
    version: str | None = None
    context: int | None = None  # for requests that name none
    stepped: bool = False  # the model is known to resume only at checkpoints
    layout: Layout | None = None

    @property
    def reports_only_zeros(self) -> bool:
        """Whether a cached count of 0 from it means nothing."""
        return self.kind == "ollama" and (0, 1) < version_of(ServerInfo(kind="", version=self.version or "")) < (
            0,
            33,
            3,
        )


def hosted_upstream(url: str) -> Upstream | None:
    found = re.match(r"(https|wss)://([^/:]+)", url)
    return Upstream(kind=_HOSTED.get(found[2], "hosted")) if found else None
