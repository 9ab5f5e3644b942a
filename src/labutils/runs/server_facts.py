"""What a server says about itself, about a model, and in one reply. Clients fill these in, and runs store them."""

import re

import msgspec


class ServerInfo(msgspec.Struct, kw_only=True, frozen=True):
    kind: str  # ollama, ollama-v1, llama-server, vllm, sglang, mlx-lm, lm-studio, deepseek or openai
    version: str = "unknown"


class ModelInfo(msgspec.Struct, kw_only=True):
    name: str
    digest: str = ""
    engine: str = ""
    details: str = ""
    context: int | None = None
    weights_bytes: int | None = None
    kv_bytes_per_token: int | None = None
    stores_prompts: bool = False  # its engine keeps displaced prompts in memory
    stepped: bool = False  # sliding-window or recurrent: it resumes only at checkpoints
    refuses_overflow: bool = False  # Ollama answers an overlong prompt with an error, and does not cut it
    builtin: bool = False
    builtin_form: str = "plain"  # or sliding or hybrid
    cloud: bool = False
    instead_of: str | None = None  # the default model that was missing

    @property
    def in_words(self) -> str:
        """The model's name, for use in a sentence."""
        if not self.builtin:
            return self.name
        return "the built-in model" if self.builtin_form == "plain" else f"the built-in {self.builtin_form} model"


Fields = dict[str, float | None]
CACHED_FIELDS = [
    "prompt_eval_cached_count",
    "usage.prompt_cache_hit_tokens",
    "usage.prompt_tokens_details.cached_tokens",
    "usage.input_tokens_details.cached_tokens",
    "usage.cache_read_input_tokens",
    "timings.cache_n",
]


class Reply(msgspec.Struct, kw_only=True, omit_defaults=True):
    """One answer from any server. None always means that the server did not say."""

    prompt_tokens: int | None = None  # cached ones included
    cached_tokens: int | None = None
    output_tokens: int | None = None
    prefill_s: float | None = None  # the server's own timer
    load_s: float | None = None
    wait_s: float = 0.0  # the caller's clock, to the first token
    total_s: float = 0.0  # the caller's clock, to the end
    fields: Fields = {}  # every number in the reply, under the server's own names

    @property
    def seconds(self) -> float:
        """The prefill time or, with no timer, the wait."""
        return self.prefill_s or self.wait_s


def count_is_null(reply: Reply) -> bool:
    """Return whether the reply has a place for the cached count and leaves it empty, as SGLang does on a miss."""
    places = [*CACHED_FIELDS, "usage.prompt_tokens_details"]
    return reply.cached_tokens is None and any(name in reply.fields for name in places)


def version_of(server: ServerInfo) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", server.version)[:3])
