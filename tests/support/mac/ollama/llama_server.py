"""The runner of GGUF models: one slot, and a store in host memory for the prompts that leave it."""

import json
import math
from dataclasses import dataclass, field

from support.mac.ollama import ApiError
from support.mac.ollama.tokens import shared_length, tokenize

KV_TYPE_SCALE = {"f16": 1, "q8_0": 17 / 32, "q4_0": 9 / 32}
COPIED_BYTES_PER_S = 20e9
MAX_CHECKPOINTS = 32
CHECKPOINT_STEP = 8192
KEPT_WHEN_CUT = 4


@dataclass(eq=False)
class Prompt:
    tokens: list = field(default_factory=list)
    checkpoints: list = field(default_factory=list)


class LlamaServer:
    command = ("llama-server", "--no-webui")

    def __init__(self, build, context, batch, env):
        self._build = build
        self._context = context
        self._batch = batch
        self._slots = int(env.get("OLLAMA_NUM_PARALLEL") or 1)  # more take memory, but only one is ever used
        self._kv_per_token = int(build.kv_per_token * KV_TYPE_SCALE[env.get("OLLAMA_KV_CACHE_TYPE") or "f16"])
        limit_mib = int(env.get("LLAMA_ARG_CACHE_RAM") or 8192)
        self._store_limit = math.inf if limit_mib < 0 else limit_mib * 2**20
        self._slot = Prompt()
        self._stored = []  # the oldest first

    def reported_bytes(self):
        """The size in /api/ps, which leaves the stored prompts out."""
        return self._build.weights + self._build.buffers + self._kv_per_token * self._context * self._slots

    def held_bytes(self):
        checkpoints = len(self._slot.checkpoints) * self._build.recurrent_bytes
        return self.reported_bytes() + checkpoints + sum(map(self._size, self._stored))

    def render(self, template, messages, tools, think, truncate):
        """Drop the oldest messages until the rest fits, keeping system messages and the last one."""
        for first in range(len(messages)):
            kept = [message for message in messages[:first] if message["role"] == "system"] + messages[first:]
            prompt = template.render(kept, tools, think)
            if not truncate or len(tokenize(prompt)) <= self._context:
                break
        return prompt

    def fit(self, tokens, truncate):
        if len(tokens) < self._context:
            return tokens
        if truncate:
            length = self._context - (self._context - KEPT_WHEN_CUT) // 2
            return tokens[:KEPT_WHEN_CUT] + tokens[KEPT_WHEN_CUT - length :]
        error = {
            "code": 400,
            "message": f"request ({len(tokens)} tokens) exceeds the available context size ({self._context} tokens)",
            "type": "exceed_context_size_error",
            "n_prompt_tokens": len(tokens),
            "n_ctx": self._context,
        }
        raise ApiError(400, json.dumps({"error": error}))

    def read(self, tokens, reply):
        """Return the cached tokens, the seconds that the prefill timer sees, and those that it does not."""
        copied_bytes = self._exchange(tokens)
        cached = min(shared_length(self._slot.tokens, tokens), len(tokens) - 1)
        checkpoints = []
        if self._build.is_hybrid:
            checkpoints = [place for place in self._slot.checkpoints if place <= cached]
            if cached < len(self._slot.tokens):  # a recurrent state cannot be wound back
                cached = max(checkpoints, default=0)
            end = len(tokens) - 4
            passed = {*range(CHECKPOINT_STEP, end, CHECKPOINT_STEP), end - self._batch, end}
            checkpoints += sorted(place for place in passed if place > cached)
        # The last token of a reply is never fed back to the model.
        self._slot = Prompt(tokens + reply[:-1], checkpoints[-MAX_CHECKPOINTS:])
        speed = self._build.speed
        return cached, speed.energy_per_request + speed.reading(cached, len(tokens)), copied_bytes / COPIED_BYTES_PER_S

    def _size(self, prompt):
        return len(prompt.tokens) * self._kv_per_token + len(prompt.checkpoints) * self._build.recurrent_bytes

    def _exchange(self, tokens):
        """If the slot is a poor match, store its prompt and bring back a better one. Return the bytes copied."""
        displaced, most_shared = self._slot, shared_length(self._slot.tokens, tokens)
        if most_shared >= len(displaced.tokens) / 2 and most_shared > len(tokens) / 10:
            return 0
        for prompt in self._stored:
            shared = shared_length(prompt.tokens, tokens)
            if shared > most_shared and shared >= len(prompt.tokens) / 4:
                self._slot, most_shared = prompt, shared
        copied_bytes = 0
        if self._slot is not displaced:
            self._stored.remove(self._slot)
            copied_bytes += self._size(self._slot)
        if displaced.tokens and self._size(displaced) <= self._store_limit:
            self._stored.append(displaced)
            copied_bytes += self._size(displaced)
        while sum(map(self._size, self._stored)) > self._store_limit:
            self._stored.pop(0)
        return copied_bytes
