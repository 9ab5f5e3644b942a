"""Measures data/reference again and rebuilds reports/reference.pdf. Leave the machine idle meanwhile.

reference.py [TRACES] [--keep-trials]      with the flag, the last measurement is continued and its findings made anew
"""

import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager

from labutils.common.files import write_json
from labutils.runs import run_folder
from labutils.runs.records import PlanEntry
from labutils.traffic.agents.description import pick_agents
from labutils.traffic.agents.schema import read_agents
from labutils.traffic.logs.download import downloaded_traces
from labutils.traffic.own_prompt import read_prompt
from support import servers

# On two cores, SmolLM2 takes minutes to read the article's prompt. Only cases A to E are measured at that size.
TOKENS = 2_000
COUNTS = {"repeats": 1, "sweep_repeats": 1, "side_repeats": 1}
AT_THE_ARTICLES_SIZE = {
    "01_speedup": {"tokens": 13_220, **COUNTS},
    "02_prefix_break": {"tokens": 13_220, "sweep_tokens": 800, "side_tokens": 500, **COUNTS},
}
CONTEXT = 16_384
REMARK = (
    "The others use the pretrained SmolLM2-135M. We raised the context (the longest prompt) that its file declares "
    f"from 8,192 to {CONTEXT:,} tokens, to fit the article's prompt. That times its reading, not its answers."
)
FRESH, REFERENCE = servers.TOOLS / "reference", servers.ROOT / "data" / "reference"


def labutils(*arguments):
    subprocess.run([sys.executable, "-m", "labutils", *map(str, arguments)], cwd=servers.ROOT, check=True)


@contextmanager
def editing_manifest():
    manifest = run_folder.read_manifest(FRESH)
    yield manifest
    write_json(FRESH / run_folder.MANIFEST, manifest)


given = [argument for argument in sys.argv[1:] if argument != "--keep-trials"]
traces = given[0] if given else downloaded_traces()
if not (traces and len(read_agents(servers.ROOT / "data" / "recordings")) == len(pick_agents([]))):
    sys.exit("The reference run holds all six agents and the traces. Run `make agents`, and give TRACES=PATH.")
if "--keep-trials" not in sys.argv:
    shutil.rmtree(FRESH, ignore_errors=True)

with servers.ollama() as url:
    model = servers.import_smollm_with_context(url, CONTEXT)
    study = ["study", "--host", url, "--run", FRESH]
    labutils(*study, "--model", model, "--depth-model", "builtin", "--tokens", TOKENS, "--only", "setup")
    with editing_manifest() as manifest:
        manifest.settings.repeats = 3
        manifest.remarks = [REMARK]
        for name, parameters in AT_THE_ARTICLES_SIZE.items():
            manifest.plan.setdefault(name, PlanEntry(parameters=parameters))
    labutils(*study, "--only", "1,2", "--minutes", 600)
    labutils(*study, "--only", "0,3,4,5,6,7,8,9", "--repeats", 6, "--minutes", 24, "--traces", traces)
    with tempfile.NamedTemporaryFile("w") as example:
        print(*read_prompt(None).lines, sep="\n", file=example, flush=True)
        labutils(*study, "--only", "10,11", "--minutes", 10, "--prompt", example.name)
    labutils("tune", "--host", url, "--run", FRESH, "--model", "builtin", "--minutes", 5)
shutil.rmtree(REFERENCE, ignore_errors=True)
shutil.copytree(FRESH, REFERENCE, ignore=shutil.ignore_patterns(".*", "report.pdf"))
labutils("report", REFERENCE)
