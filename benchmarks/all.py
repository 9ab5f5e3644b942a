"""`make bench`: runs the benchmarks one after another. Leave the machine idle meanwhile."""

import subprocess
import sys
from pathlib import Path

SPEED = ["interfaces", "explorer", "audit", "proxy", "traces", "agent_logs", "notebooks", "depth"]
ON_REQUEST = ["replay", "check", "what_if", "inference", "faults", "llama_server", "noise", "second_client"]
ON_REQUEST += ["capacity", "tune", "timed_audit"]

names = " ".join(sys.argv[1:]).replace(",", " ").split() or SPEED
if unknown := set(names) - {*SPEED, *ON_REQUEST}:
    sys.exit(f"There is no benchmark {min(unknown)}. Pick from: {', '.join(SPEED + ON_REQUEST)}.")
failed = []
for name in names:
    print(f"\n== {name}", flush=True)
    failed += [name] * bool(subprocess.run([sys.executable, Path(__file__).with_name(f"{name}.py")]).returncode)
sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)
