"""Measuring: trials, calibration and the `run` of a notebook. These names are for use inside a trial."""

from labutils.measure.concurrent_stream import ask_beside_a_stream
from labutils.measure.energy import EnergyWindows
from labutils.measure.made_up_conversation import assistant, coding_conversation, user
from labutils.measure.resume_search import distances_to_try
from labutils.measure.trial import HOSTED_PAUSE_S
from labutils.servers.memory import largest_prompt

__all__ = [
    "HOSTED_PAUSE_S",
    "EnergyWindows",
    "ask_beside_a_stream",
    "assistant",
    "coding_conversation",
    "distances_to_try",
    "largest_prompt",
    "user",
]
