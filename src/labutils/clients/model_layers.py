"""What the metadata in Ollama's /api/show says about a model's layers."""

import math
import re
from typing import Any

from labutils.clients.usage import Json

USUAL_LAYER_BYTES = 4096  # a token's keys and values in one layer of most open models: 8 heads of 128, or 4 of 256

# Families with sliding-window or recurrent layers, and every how many layers one has full attention. For
# safetensors, Ollama shows only the family's name. A family that is missing here is found by calibration.
_FULL_ATTENTION_EVERY = {
    r"qwen3[._]?[5-9]|qwen3_?next": 4,
    r"gemma[34]": 5,
    r"gpt[-_]?oss|lfm2": 2,
}


def layer_facts(shown: Json) -> dict[str, Any]:
    """Return the model's metadata without the family's name before each key, and that name as `family`."""
    listed = shown.get("model_info") or {}
    family = listed.get("general.architecture") or ""
    own = {key.removeprefix(f"{family}."): value for key, value in listed.items() if key.startswith(f"{family}.")}
    return own | {"family": family}


def _interval_of_family(facts: dict[str, Any]) -> int | None:
    family = facts.get("family", "").lower()
    return next((every for pattern, every in _FULL_ATTENTION_EVERY.items() if re.match(pattern, family)), None)


def is_stepped(facts: dict[str, Any]) -> bool:
    named = any(re.search(r"sliding_window|ssm\.|shortconv|full_attention", key) for key in facts)
    return named or _interval_of_family(facts) is not None


def kv_bytes_per_token(facts: dict[str, Any]) -> int | None:
    """Return the KV cache that each token adds, at 16 bits. Only layers with full attention grow with the prompt."""
    layers, heads = facts.get("block_count"), facts.get("attention.head_count")
    if not layers:
        return None
    full_layers = math.ceil(layers / (facts.get("full_attention_interval") or _interval_of_family(facts) or 1))
    kv_heads = facts.get("attention.head_count_kv") or heads
    key = facts.get("attention.key_length")
    if not key and isinstance(heads, int) and heads and facts.get("embedding_length"):
        key = facts["embedding_length"] // heads
    if not (kv_heads and key):
        return full_layers * USUAL_LAYER_BYTES
    all_heads = sum(kv_heads) if isinstance(kv_heads, list) else kv_heads * full_layers
    return 2 * all_heads * (key + (facts.get("attention.value_length") or key))
