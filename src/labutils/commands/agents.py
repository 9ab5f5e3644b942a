"""`labutils agents`: installs real coding agents and records them in the article's scenarios."""

import argparse

from labutils.common import paths
from labutils.traffic.agents.runner import run_agents


def run(options: argparse.Namespace) -> int:
    return 0 if run_agents(options.names, paths.recordings(), options.download) else 1
