"""How often `labutils tune` names a winner among candidates that are all the same server."""

import json
import tempfile

from support.commands import PRIVATE, labutils

RUNS = 20
SAME = ["--server", "llama-server", "--model", "builtin", "--only-tried", "--try", "seed=1,2,3", "--tokens", 1_500]

winners = 0
for _ in range(RUNS):
    with tempfile.TemporaryDirectory() as scratch:
        winners += json.loads(labutils("tune", "--json", *SAME, cwd=scratch, python=PRIVATE).stdout)["confirmed"]
print(f"With identical candidates, a winner was named in {winners} of {RUNS} runs.")
