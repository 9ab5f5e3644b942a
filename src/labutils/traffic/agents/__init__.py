"""Real coding agents, installed and driven through the recorder with a network of loopback alone."""

from collections.abc import Sequence
from pathlib import Path


def run_agents(names: Sequence[str], out: Path, download: bool, scenarios: Sequence[str] | None = None) -> bool:
    """True if every picked agent ran every scenario that applies to it. No names means all agents.

    Naming `scenarios` runs only those, and nothing against real servers.
    """
    from labutils.traffic.agents.runner import run  # late, so that reading results needs only msgspec

    return run(names, out, download, scenarios)
