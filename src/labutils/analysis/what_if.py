"""What a conversation would cost, by the cost model of a saved run."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from labutils.analysis.cost_model import CostModel


@dataclass(frozen=True)
class PlannedConversation:
    length: int = 27_190  # tokens in the last request
    head: int = 9_060  # tokens in the first
    turn_tokens: int = 370
    first_break: int = 0  # the turn, counted from 1; 0 is never
    break_every: int = 0  # turns from each break to the next; 0 is never again
    position: float = 0.0  # of the change, as a share of the previous prompt


PRESETS = {
    "97% cached": PlannedConversation(),
    "92% cached": PlannedConversation(first_break=2, break_every=1, position=0.9485),
    "Break at turn 2": PlannedConversation(length=82_690, first_break=2),
    "Break at turn 200": PlannedConversation(length=82_690, first_break=200),
}


def predict(cost: CostModel, conversation: PlannedConversation) -> pd.DataFrame:
    """Return one row for each turn: its tokens, its predicted wait, and the wait if nothing ever broke."""
    sizes = np.arange(min(conversation.head, conversation.length), conversation.length + 1, conversation.turn_tokens)
    previous = np.concatenate([[0], sizes[:-1]])
    turn = np.arange(1, len(sizes) + 1)
    since = turn - conversation.first_break
    due = (since >= 0) & (since % conversation.break_every == 0) if conversation.break_every else since == 0
    broken = due & (turn > 1) & (conversation.first_break > 0)
    cached = np.where(broken, np.round(previous * conversation.position), previous).astype(int)
    return pd.DataFrame(
        {
            "turn": turn,
            "prompt_tokens": sizes,
            "broken": broken,
            "cached_expected": cached,
            "clean_cached_expected": previous,
            "predicted_s": cost.seconds(cached, sizes),
            "clean_predicted_s": cost.seconds(previous, sizes),
            "extrapolated": sizes > cost.longest,
        }
    )
