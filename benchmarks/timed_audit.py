"""The audit's verdicts from times alone, over 300 simulated conversations for each fault."""

import tempfile
from pathlib import Path

from test_timed_audit import verdicts

with tempfile.TemporaryDirectory() as scratch:
    for fault in ("none", "stall", "whole miss", "partial miss", "never cached"):
        print(f"{fault}: {dict(verdicts(Path(scratch, 'r.jsonl'), fault, range(1_000, 1_300)))}")
