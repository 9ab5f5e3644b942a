"""`labutils study`: runs the notebooks and writes the PDF."""

import argparse
from pathlib import Path

from labutils.runs.records import Settings
from labutils.servers.server import ServerOptions
from labutils.study.runner import StudyRequest, run_study
from labutils.traffic.audit.findings.explanations import printable
from labutils.traffic.audit.turns import BYTES_PER_TOKEN


def run(options: argparse.Namespace) -> int:
    if options.logs or options.traces:
        _check_data(options)
    request = StudyRequest(
        prompt=options.prompt,
        prompt_tokens=_check_prompt(options.prompt) if options.prompt else 0,
        show_text=options.show_text,
        server=ServerOptions.parsed_from(options),
        settings=Settings(**{name: getattr(options, name) for name in Settings.__struct_fields__}),
        only=options.only.split(","),
        also=options.also,
        traces=options.traces,
        logs=options.logs,
    )
    return 0 if run_study(options.run, request) else 1


def _check_prompt(file: Path) -> int:
    """Read the user's prompt now, and say here what its report will not quote. Return roughly its tokens."""
    from labutils.traffic.own_prompt import read_prompt

    own = read_prompt(file)
    for line, kind in own.changing_lines().items():
        print(f"Line {line + 1} of your prompt holds {kind}: {printable(own.lines[line][:80])}")
    return own.size // BYTES_PER_TOKEN


def _check_data(options: argparse.Namespace) -> None:
    """Read the user's data now, since its notebook runs last."""
    from labutils.traffic.logs import inputs, traces  # they import pandas, which a study does not wait for

    if options.traces:
        traces.read_traces(options.traces)
    if options.logs:
        found = inputs.read_real_use(options.logs)
        print(*found.sources, *found.notices, "", sep="\n")
