"""What every client offers. A client for a new kind of API subclasses `Client`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import msgspec

from labutils.clients.http import Http, OnToken
from labutils.clients.usage import Json
from labutils.runs.server_facts import ModelInfo, Reply, ServerInfo


class Activity(msgspec.Struct):
    """What a server shows of all its clients' requests."""

    marks: dict[str, object]  # for each model or slot, a value that every request to it changes
    working: bool = False  # a request is known to be running

    def changed_since(self, earlier: "Activity") -> set[str]:
        return {name for name, mark in self.marks.items() if earlier.marks.get(name) != mark}


class Rendered(msgspec.Struct):
    text: str
    tokens: Sequence[int] | None = None

    @property
    def units(self) -> Sequence[int]:
        """Tokens or, with no tokenizer to ask, bytes."""
        return self.tokens or self.text.encode()


class Client(ABC):
    """A request in, a Reply out. Methods that only some servers support do nothing on the others."""

    def __init__(self, http: Http, url: str, server: ServerInfo) -> None:
        self.http = http
        self.url = url
        self.server = server

    def model_names(self) -> list[str]:
        """Return the models that can answer a request."""
        return []

    @abstractmethod
    def model_info(self, name: str) -> ModelInfo | None:
        """Describe the model, or return None if the server does not have it."""

    @abstractmethod
    def chat(self, model: str, chat: Json, context: int | None, limit: int = 1, on_token: OnToken = None) -> Reply:
        """Send `chat`, which is in OpenAI's shape, and allow at most `limit` tokens of output.

        With `context` None, the request is an ordinary client's: the server's defaults apply.
        """

    def render_text(self, model: str, chat: Json, context: int | None) -> str | None:
        """Return the prompt that the server would make of it, where it tells. Nothing is read or cached."""
        return None

    def render(self, model: str, chat: Json, context: int | None) -> Rendered | None:
        """Return that prompt, with its tokens where the server tells those too."""
        text = self.render_text(model, chat, context)
        return Rendered(text) if text else None

    def loaded_context(self, model: str) -> int | None:
        """Return the context that the server really gave the model, where it tells."""
        return None

    def seconds_to_expiry(self, model: str) -> float | None:
        """Return how long the model will stay loaded if no request comes, where the server tells."""
        return None

    def shown_settings(self) -> dict[str, str]:
        """Return those of its settings that the server shows to a client."""
        return {}

    def activity(self) -> Activity | None:
        """Return what the server shows of all its clients' requests, or None if it shows nothing."""
        return None

    def unload(self, model: str) -> None:  # noqa: B027
        """Free the model and its stored prompts, where the server can."""
