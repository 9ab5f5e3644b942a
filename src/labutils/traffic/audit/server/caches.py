"""What a server will still hold of the prompts that it was sent. A prompt is its tokens, or its bytes."""

from collections import deque
from collections.abc import Sequence

from labutils.traffic.audit.prompt_patterns import shared_length

Units = Sequence[int]


class RecentPrompts:
    """The longest match among the latest few: one for Ollama up to 0.24, ten for mlx-lm."""

    def __init__(self, held: int) -> None:
        self._prompts: deque[Units] = deque(maxlen=held)

    def serve(self, prompt: Units) -> int:
        cached = max((shared_length(old, prompt) for old in self._prompts), default=0)
        self._prompts.append(prompt)
        return cached


class SlotAndShelf:
    """llama-server with one slot. A prompt that would lose most of the slot sends it to a shelf in host memory."""

    def __init__(self) -> None:
        self._slot: Units = ()
        self._shelf: list[Units] = []

    def serve(self, prompt: Units) -> int:
        cached = shared_length(self._slot, prompt)
        if self._slot and (cached <= len(prompt) / 10 or cached < len(self._slot) / 2):
            self._put_away(self._slot)
            kept, best = cached / len(self._slot), None
            for stored in self._shelf:
                match = shared_length(stored, prompt)
                if match / len(stored) >= 0.25 and match / len(stored) > kept and match > cached:
                    cached, kept, best = match, match / len(stored), stored
            self._shelf = [stored for stored in self._shelf if stored is not best]
        self._slot = prompt
        return cached

    def _put_away(self, prompt: Units) -> None:
        # No stored prompt is ever a prefix of a later one: each ends in the reply that followed it.
        if all(shared_length(stored, prompt) < len(prompt) for stored in self._shelf):
            self._shelf.append(prompt)
