"""What the recorder learns about the server behind it, and stores with each exchange."""

import re
import zlib
from typing import Literal

import msgspec

from labutils.runs.server_facts import ServerInfo, version_of

BLOCK_BYTES = 256
CHECKSUM_DIGITS = 4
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


class Rendering(msgspec.Struct, frozen=True):
    """A prompt as the server rendered it, in a form that shows where two prompts part and holds no text."""

    size: int  # bytes
    checksums: str  # of each whole block

    @classmethod
    def of(cls, text: str) -> "Rendering":
        data = text.encode()
        blocks = (data[end - BLOCK_BYTES : end] for end in range(BLOCK_BYTES, len(data) + 1, BLOCK_BYTES))
        return cls(len(data), "".join(f"{zlib.crc32(block):08x}"[:CHECKSUM_DIGITS] for block in blocks))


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
        version = version_of(ServerInfo(kind=self.kind, version=self.version or ""))
        return self.kind == "ollama" and (0, 1) < version < (0, 33, 3)


def hosted_upstream(url: str) -> Upstream | None:
    found = re.match(r"(https|wss)://([^/:]+)", url)
    return Upstream(kind=_HOSTED.get(found[2], "hosted")) if found else None
