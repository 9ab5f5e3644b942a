"""Twenty checks and five studies on Ollama, beside a second client of the same model. The cache works throughout."""

import itertools
import json
import tempfile
from collections import Counter
from pathlib import Path

from labutils.analysis.claims import published
from support import servers
from support.commands import claims_of, labutils
from support.neighbours import second_client, shared_model

# Words in each of its prompts, seconds between them, and its options. 13,568 is the study's own context.
CHECKS = list(itertools.product([20, 1_500], [0, 0.05, 0.3, 1, 4], [None, {"num_ctx": 8_192}]))
SAME_LOAD = {"num_ctx": 13_568, "num_batch": 512}
STUDIES = [(1_500, 0, None), (1_500, 0, SAME_LOAD), (20, 0.3, SAME_LOAD), (20, 3, SAME_LOAD), (1_500, 8, None)]

with servers.ollama() as url, shared_model(url) as model, tempfile.TemporaryDirectory() as scratch:
    outcomes = Counter()
    for words, pause_s, options in CHECKS:
        with second_client(url, model, words, pause_s, options):
            done = labutils("check", "--host", url, "--model", model, "--json", cwd=scratch, expect=None)
        result = json.loads(done.stdout)
        named = result["verdict"] == "cannot_tell" and "Another program" in result["reason"]
        right = result["verdict"] == "working" and result["head_edit_breaks"]
        outcomes["named the other client" if named else "right" if right else f"WRONG: {result}"] += 1
    print(f"Checks: {dict(outcomes)}", flush=True)

    for number, (words, pause_s, options) in enumerate(STUDIES):
        folder = Path(scratch, str(number))
        with second_client(url, model, words, pause_s, options):
            arguments = ["--host", url, "--model", model, "--only", "1,2", "--run", folder]
            done = labutils("study", *arguments, cwd=scratch, expect=None)
        claims = claims_of(folder) if (folder / "claims.json").exists() else {}
        verdicts = {
            name: claim["verdict"]
            for name, claim in claims.items()
            if published().claims[name].headline and claim["measured"]
        }
        stopped = "Another program is using the server (" in done.stderr
        print(f"Study beside {words} words every {pause_s} s: stopped and named it: {stopped}; {verdicts}", flush=True)
