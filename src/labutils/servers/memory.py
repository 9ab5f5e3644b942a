"""How much memory a model needs for prompts of a given size, and which sizes this machine has room for."""

import math
import os
from bisect import bisect_left

import msgspec

from labutils.common.errors import LabError
from labutils.runs.conditions import GIB
from labutils.runs.server_facts import ModelInfo
from labutils.servers import machine

MIN_CONTEXT = 2048
STORED_PROMPTS_LIMIT = 8 * GIB  # of llama-server and of Ollama's MLX runner, by default
WORKING_BYTES = GIB  # compute buffers, the notebook's kernel, and room to spare
METAL_SHARE = 0.74  # of physical memory; a 16 GB M5 gives its GPU 11.84 GiB
MACOS_BYTES = 3 * GIB  # what the system cannot give up
# The most that a trial displaces between two unloads, in contexts. The depth trial can make room for its
# last break, which leaves its breaks at 1/16 and 1/4 of the depth.
STORED_COPIES = 1.35
STORED_COPIES_AT_DEPTH = 0.35


def context_for(tokens: int, model: ModelInfo) -> int:
    """Return the num_ctx for prompts of up to `tokens`, with room for the reply and for our own error in sizing."""
    wanted = max(MIN_CONTEXT, 256 * math.ceil((int(tokens * 1.01) + 128) / 256))
    return min(wanted, model.context or wanted)


def largest_prompt(context: int) -> int:
    return int(context * 0.995) - 64


def kv_bytes(model: ModelInfo, tokens: int) -> int:
    """Return the size of the KV cache. For an unknown model we assume qwen3:4b's, which is large for its class."""
    return tokens * (model.kv_bytes_per_token or 147_456)


def in_gib(size: float) -> str:
    return f"{size / GIB:.1f} GiB"


class Room(msgspec.Struct, frozen=True):
    """The memory that a model may take on this machine, in bytes."""

    physical: int
    budget: int  # what we plan with, unless the user names a size
    stored_limit: int = STORED_PROMPTS_LIMIT

    @classmethod
    def here(cls, loaded_bytes: int, stored_limit: int) -> "Room":
        """Return the room on this machine. `loaded_bytes` is held by models that will be unloaded to make way."""
        physical, available = machine.physical_memory(), machine.available_memory()
        # macOS's "available" leaves out all that it would compress, so it says little about what fits.
        if machine.is_mac() or available is None:
            return cls(physical, min(int(physical * METAL_SHARE), physical - MACOS_BYTES), stored_limit)
        return cls(physical, min(physical, available + loaded_bytes), stored_limit)

    def needed(self, model: ModelInfo, context: int, stored_copies: float) -> int:
        """Return the bytes of the weights, the KV cache of every slot, and the prompts that the engine stores."""
        cache = kv_bytes(model, context)
        slots = os.environ.get("OLLAMA_NUM_PARALLEL", "")
        slot_count = max(1, int(slots)) if slots.isdecimal() and model.engine != "mlx" else 1
        stored = min(self.stored_limit, int(cache * stored_copies)) if model.stores_prompts else 0
        return (model.weights_bytes or 0) + cache * slot_count + stored + WORKING_BYTES

    def is_tight(self, model: ModelInfo, context: int) -> bool:
        """Return whether storing a whole displaced prompt would leave other programs under half the memory."""
        with_it, without = (self.needed(model, context, copies) for copies in (STORED_COPIES, STORED_COPIES_AT_DEPTH))
        return with_it - without > GIB and with_it > min(self.budget, self.physical // 2)


def fit_prompt(model: ModelInfo, room: Room | None, wanted: int, deep: bool = False) -> tuple[int, str]:
    """Return the longest prompt up to `wanted` that the model's context and the budget allow, and what limits it."""
    limit, cause = _within_context(model, wanted)
    smallest = min(wanted, largest_prompt(MIN_CONTEXT) - 64)
    if limit < smallest:
        raise LabError(f"{model.name} cannot be studied: {cause}. Pick another model.")
    if room is None:
        return limit, cause

    def needed(tokens: int) -> int:
        return room.needed(model, context_for(tokens, model), STORED_COPIES_AT_DEPTH if deep else STORED_COPIES)

    if needed(smallest) > room.physical:
        raise LabError(
            f"{model.name} needs {in_gib(needed(smallest))} of memory, and this machine has "
            f"{in_gib(room.physical)}. Pick a smaller model."
        )
    # A model that fills the budget by itself still gets a little room for its prompts.
    budget = max(room.budget, min(room.physical, needed(smallest) + GIB))
    if needed(limit) > budget:
        cause = f"{limit:,} tokens need {in_gib(needed(limit))} of memory, and the study may take {in_gib(budget)}"
        limit = bisect_left(range(limit), True, key=lambda tokens: needed(tokens) > budget) - 1
    return limit, cause


def check_named_size(model: ModelInfo, room: Room | None, tokens: int, deep: bool = False) -> str | None:
    """Refuse a size that the user named only if it cannot fit. Return a warning if it is over the budget."""
    limit, cause = _within_context(model, tokens)
    if room and not cause:

        def needed(size: int) -> int:
            return room.needed(model, context_for(size, model), stored_copies=0)

        if needed(tokens) > room.physical:
            cause = f"they need {in_gib(needed(tokens))} of memory, and this machine has {in_gib(room.physical)}"
            limit = fit_prompt(model, room, tokens, deep)[0]
    if cause:
        raise LabError(f"Prompts of {tokens:,} tokens do not fit {model.name}: {cause}. Ask for {limit} or fewer.")
    cause = fit_prompt(model, room, tokens, deep)[1]
    return f"Memory may run short: {cause}. If the machine swaps, the trial is stopped." if cause else None


def _within_context(model: ModelInfo, wanted: int) -> tuple[int, str]:
    if model.context and wanted > largest_prompt(model.context):
        return largest_prompt(model.context), f"the model's context is {model.context:,} tokens"
    return wanted, ""
