"""What a conversation would cost, by the cost model of a saved run."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from labutils.analysis.cost_model import CostModel
from labutils.analysis.resume import Resume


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


def predict(cost: CostModel, conversation: PlannedConversation, resume: Resume | None = None) -> pd.DataFrame:
    """Return one row for each turn: its tokens, its predicted wait, and the wait if nothing ever broke.

    With no `resume`, the model is taken to resume exactly at each change.
    """
    sizes = np.arange(min(conversation.head, conversation.length), conversation.length + 1, conversation.turn_tokens)
    previous = np.concatenate([[0], sizes[:-1]])
    turn = np.arange(1, len(sizes) + 1)
    since = turn - conversation.first_break
    due = (since >= 0) & (since % conversation.break_every == 0) if conversation.break_every else since == 0
    broken = due & (turn > 1) & (conversation.first_break > 0)
    cached = np.where(broken, np.round(previous * conversation.position), previous).astype(int)
    if resume:
        cached = np.array([resume.cached(*each) for each in zip(cached, previous, strict=True)])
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


def remarks(conversation: PlannedConversation, turns: pd.DataFrame) -> list[str]:
    """Return why a part of the plan had no effect on the predicted `turns`."""
    lines = []
    if conversation.head > conversation.length:
        lines.append("The first request is longer than the whole conversation, so it was cut to that length.")
    if conversation.first_break > len(turns):
        lines.append(
            f"The conversation ends at turn {len(turns):,}, before the break at turn {conversation.first_break}. "
            "Make it longer, or break it earlier."
        )
    elif conversation.first_break == 1:
        lines.append("Turn 1 cannot break the cache, because nothing is cached before it.")
    elif conversation.break_every and not conversation.first_break:
        lines.append("Breaks repeat only after a first one. Set the turn of the first break.")
    if turns.broken.any() and conversation.position == 1:
        lines.append("A change at 100% comes after all that was cached, so it loses nothing.")
    return lines
