"""Measures data/reference again and rebuilds reports/reference.pdf. Leave the machine idle meanwhile."""

import shutil
import subprocess
import sys

from labutils.traffic.agents.description import pick_agents
from labutils.traffic.agents.schema import read_agents
from labutils.traffic.logs.download import downloaded_traces
from support import servers

# A cold read of SmolLM2's whole context takes about a minute on two cores; this size keeps all repeats.
TOKENS = 2_000


def labutils(*arguments):
    subprocess.run([sys.executable, "-m", "labutils", *map(str, arguments)], cwd=servers.ROOT, check=True)


traces = sys.argv[1] if sys.argv[1:] else downloaded_traces()
if not (traces and len(read_agents(servers.ROOT / "data" / "recordings")) == len(pick_agents([]))):
    sys.exit("The reference run holds all six agents and the traces. Run `make agents`, and give TRACES=PATH.")
fresh, reference = servers.TOOLS / "reference", servers.ROOT / "data" / "reference"
shutil.rmtree(fresh, ignore_errors=True)
with servers.ollama() as url:
    servers.import_smollm(url)
    labutils(
        "study",
        "--host",
        url,
        "--model",
        servers.SMOLLM,
        "--depth-model",
        "builtin",
        "--tokens",
        TOKENS,
        "--traces",
        traces,
        "--run",
        fresh,
    )
shutil.rmtree(reference, ignore_errors=True)
shutil.copytree(fresh, reference, ignore=shutil.ignore_patterns(".*", "report.pdf"))
labutils("report", reference)
