"""The options of every command. Only the module of the chosen command is imported, so --help is instant."""

import argparse
import errno
import signal
import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path

from labutils import __version__
from labutils.common import paths
from labutils.common.errors import DiskFull, LabError


def _between(least: float, most: float, kind: type) -> Callable[[str], float]:
    def number(text: str) -> float:
        value = kind(text.replace(",", "") if kind is int else text)
        if not least <= value <= most:
            raise argparse.ArgumentTypeError(f"must be from {least:,} to {most:,}")
        return value

    return number


def _path(text: str) -> Path:
    return paths.resolve(text)  # it also expands ~, as a shell leaves the ~ in `make study RUN=~/x`


def _existing(text: str) -> Path:
    if not _path(text).exists():
        raise argparse.ArgumentTypeError(f"there is no file or folder {text}")
    return _path(text)


def _add_server_options(parser: argparse.ArgumentParser, host: str = "") -> None:
    add = parser.add_argument
    add("--host", help=host or "the server (default: OLLAMA_HOST, a running Ollama, or else a private one)")
    add("--model", help="the model, or builtin, builtin-sliding or builtin-hybrid (default: qwen3:4b)")
    add("--download", action="store_true", help="download missing models, and a study's traces, without asking")
    add("--api-key-env", metavar="NAME", help="environment variable that holds the server's key")
    add(
        "--header",
        dest="headers",
        action="append",
        default=[],
        metavar="'NAME: VALUE'",
        help="send this header; repeatable",
    )
    add("--yes", action="store_true", help="use an endpoint that may charge without asking")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="labutils", description="Measure prompt caching on your own machine.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    study = command("study", "run the notebooks and write the PDF report")
    _add_server_options(study)
    add = study.add_argument
    add("--depth-model", help="the model for the 128k conversation (default: llama3.2:1b)")
    add(
        "--run",
        type=_path,
        metavar="DIR",
        help="the run folder, new or to continue (default: under data/runs)",
    )
    add("--only", default="", metavar="NAMES", help="notebooks to run, such as speedup,depth")
    add(
        "--also",
        action="extend",
        nargs="+",
        default=[],
        metavar="URL[,model=NAME][,key-env=NAME][,flag=on|off]",
        help="further servers for the visibility notebook",
    )
    add("--traces", type=_existing, metavar="PATH", help="WEKA's Claude Code traces, as a folder or an archive")
    add(
        "--logs",
        type=_existing,
        action="extend",
        nargs="+",
        default=[],
        metavar="PATH",
        help="usage logs, agents' log folders or recordings",
    )
    add("--prompt", type=_existing, metavar="FILE", help="also measure your own system prompt: text, or a JSON request")
    add("--show-text", action="store_true", help="let the run and its report quote lines of that prompt")
    add("--minutes", type=_between(0.1, 10_000, float), help="time allowed, or time to add to --run (default: 45)")
    add("--tokens", type=_between(256, 1_000_000, int), help="length of the repeated prompt (default: 13220)")
    add("--depth", type=_between(1900, 1_000_000, int), help="length of the deep conversation (default: 130000)")
    add(
        "--repeats",
        type=_between(1, 100, int),
        help="trials of each headline but depth; can be raised for --run (default: 6)",
    )

    add = command("tune", "try server settings on private servers, and say which to use").add_argument
    add("--server", choices=["ollama", "llama-server"], help="the kind of server (default: that of --host, or Ollama)")
    add("--host", help="your running server, which is only read for its kind, model and settings")
    add("--model", help="an Ollama model, a GGUF file for llama-server, or builtin (default: qwen3:4b)")
    add("--download", action="store_true", help="download a missing model without asking")
    add(
        "--try",
        dest="tried",
        action="append",
        default=[],
        metavar="NAME=A,B",
        help="also try these values of a setting; with several, every combination",
    )
    add("--only-tried", action="store_true", help="try only those, and none of our candidates")
    add(
        "--workload", type=_existing, metavar="FILE", help="a recording of your agent (default: a made-up conversation)"
    )
    add("--tokens", type=_between(500, 200_000, int), help="that conversation's length (default: up to 10000)")
    add("--minutes", type=_between(0.1, 10_000, float), default=15, help="time allowed (default: 15)")
    add("--run", type=_path, metavar="DIR", help="the run folder, new or to add to (default: under data/runs)")
    add("--json", action="store_true", help="print the result as JSON")

    check = command("check", "is the prompt cache working on this server and model? Exits with 0 only if so")
    _add_server_options(check)
    check.add_argument("--json", action="store_true", help="print the result as JSON")

    add = command(
        "report", "build the report of a saved run, or one that compares several; needs no server"
    ).add_argument
    add(
        "runs",
        nargs="*",
        type=_path,
        metavar="RUN",
        help="a run folder or a zip of one (default: the newest)",
    )
    add("--out", type=_path, metavar="FILE", help="a name that ends in .pdf or .html (default: a PDF in reports)")

    add = command("explore", "open the explorer in JupyterLab; needs no server").add_argument
    add("runs", nargs="*", type=_path, metavar="RUN", help="runs or recordings besides those under data/")
    add(
        "--port",
        type=_between(0, 65535, int),
        default=8888,
        help="JupyterLab's port, or the next free one (default: 8888)",
    )
    add("--no-browser", action="store_true", help="only print the address")

    add = command("record", "record an agent's requests through a proxy, and say why its turns were slow").add_argument
    add(
        "agent",
        nargs=argparse.REMAINDER,
        metavar="-- AGENT ...",
        help="the command that starts your agent; without it, the proxy runs until Ctrl-C",
    )
    add(
        "--upstream", metavar="URL", help="the server that the agent uses (default: the agent's own setting, or Ollama)"
    )
    add(
        "--port",
        type=_between(0, 65535, int),
        help="the proxy's port on loopback (default: 11435, or any for an AGENT)",
    )
    add("--out", type=_path, metavar="FILE", help="the recording, new or to add to (default: under data/recordings)")

    audit = command("audit", "explain and price each cache break in recordings, or analyse traces and usage logs")
    add = audit.add_argument
    add("paths", nargs="*", type=_existing, metavar="PATH", help="a file or folder (default: the newest recording)")
    add(
        "--my-logs",
        action="store_true",
        help="read the logs of Claude Code, Codex, Pi, omp and Qwen Code from their usual folders",
    )
    add("--json", action="store_true", help="print the result as JSON")
    add("--fail-on-break", action="store_true", help="exit with 1 if there is a break, a miss or a cut prompt")
    add("--against", type=_existing, metavar="AFTER", help="say what a fix saved, given a recording made after it")
    add(
        "--report",
        type=_path,
        nargs="?",
        const=True,
        metavar="FILE",
        help="write a report, as .pdf or .html (default: a PDF in reports)",
    )
    add("--show-text", action="store_true", help="let the report quote the prompts")
    add("--replay", action="store_true", help="send the requests to the server and measure the seconds")
    _add_server_options(audit, host="compare the prompts as this server renders them")

    add = command("agents", "install real coding agents and record them in the article's scenarios").add_argument
    add("names", nargs="*", metavar="AGENT", help="opencode1, opencode2, kilo, pi, omp or dsh (default: all)")
    add("--download", action="store_true", help="install them without asking")
    return parser


def main() -> int:
    options = _parser().parse_args()
    for ending in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(ending) == signal.SIG_DFL:  # nohup ignores SIGHUP on purpose
            signal.signal(ending, signal.default_int_handler)  # clean up as after Ctrl-C
    try:
        return import_module(f"labutils.commands.{options.command}").run(options)
    except KeyboardInterrupt:
        print("Stopped.", file=sys.stderr)
        return 130
    except (LabError, OSError) as error:
        full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
        print(f"Error: {DiskFull() if full else error}", file=sys.stderr)
        return 1
