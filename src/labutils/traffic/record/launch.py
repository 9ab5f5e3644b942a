"""How to start a coding agent so that it talks to the recorder. Nothing of the user's own configuration is changed."""

import json
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import json5
from yarl import URL

from labutils.clients.address import Address, parse_host
from labutils.common.errors import LabError

PLACEHOLDER_KEY = "none"  # agents refuse to start without a key, even for a server that needs none


@dataclass
class Target:
    """The recorder, as an agent must be told of it."""

    upstream: Address
    url: str  # stands for the upstream's address, with its path
    scratch: Path  # for files that last as long as the agent

    @property
    def root(self) -> str:
        return self.url.removesuffix("/v1")

    @property
    def openai(self) -> str:
        """The base URL for an OpenAI-style client, which ends in /v1 unless the upstream has a path of its own."""
        return self.url if URL(self.url).path.strip("/") else f"{self.url}/v1"

    def redirected(self, providers: dict[str, str]) -> dict[str, str]:
        """Return the recorder's address for each provider that is the upstream. Others, and their keys, stay away."""
        return {
            name: f"{URL(self.url).origin()}{URL(url).raw_path.rstrip('/')}"
            for name, url in providers.items()
            if _place(url) == _place(self.upstream.url)
        }

    def placeholder(self, variable: str, *alternatives: str) -> dict[str, str]:
        is_local = not self.upstream.url.startswith("https://")
        return (
            {variable: PLACEHOLDER_KEY} if is_local and not any(map(os.environ.get, [variable, *alternatives])) else {}
        )


@dataclass
class Launch:
    arguments: list[str] = field(default_factory=list)  # these go before the user's own
    env: dict[str, str] = field(default_factory=dict)


def _place(url: str) -> tuple[str, int | None]:
    address = Address(parse_host(url))
    return "localhost" if address.is_loopback else address.hostname, URL(address.url).port


def _settings(file: Path) -> Any:
    try:
        return json5.loads(file.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError):  # the agent itself will say what is wrong with its file
        return {}


def _base_urls(providers: Any, *keys: str) -> dict[str, str]:
    """Return the address that each provider of a settings file has under these nested keys."""
    found = {}
    for name, value in providers.items() if isinstance(providers, dict) else ():
        with suppress(KeyError, TypeError, ValueError, AttributeError, LabError):
            for key in keys:
                value = value[key]
            if value.startswith("http") and _place(value):
                found[name] = value
    return found


def _opencode_providers() -> dict[str, str]:
    folders = [Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "opencode")]
    folders += [*reversed(Path.cwd().parents), Path.cwd(), Path.cwd() / ".opencode"]
    files = [folder / name for folder in folders for name in ("opencode.json", "opencode.jsonc")]
    settings = [_settings(file) for file in [*files, Path(os.environ.get("OPENCODE_CONFIG", ""))]]
    found: dict[str, str] = {}
    for each in [*settings, _opencode_inline()]:
        found |= _base_urls(each.get("provider"), "options", "baseURL")
    return found


def _opencode_inline() -> Any:
    try:
        return json5.loads(os.environ.get("OPENCODE_CONFIG_CONTENT") or "{}")
    except ValueError:
        raise LabError("OPENCODE_CONFIG_CONTENT is not JSON. Correct it, or unset it.") from None


def _pi_providers() -> dict[str, str]:
    folder = Path(os.environ.get("PI_CODING_AGENT_DIR") or "~/.pi/agent").expanduser()
    return _base_urls(_settings(folder / "models.json").get("providers"), "baseUrl")


def _claude_code(target: Target) -> Launch:
    # An address in its settings file would outrank the variable.
    settings = json.dumps({"env": {"ANTHROPIC_BASE_URL": target.root}})
    return Launch(["--settings", settings], target.placeholder("ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_API_KEY"))


def _codex(target: Target) -> Launch:
    provider = {"name": '"labutils"', "base_url": json.dumps(target.openai), "wire_api": '"responses"'}
    if os.environ.get("OPENAI_API_KEY"):
        provider["env_key"] = '"OPENAI_API_KEY"'
    elif target.upstream.hostname in ("chatgpt.com", "api.openai.com"):
        provider["requires_openai_auth"] = "true"
    table = ",".join(f"{name}={value}" for name, value in provider.items())
    return Launch(["-c", 'model_provider="labutils"', "-c", f"model_providers.labutils={{{table}}}"])


def _qwen_code(target: Target) -> Launch:
    return Launch(["--auth-type", "openai", "--openai-base-url", target.openai], target.placeholder("OPENAI_API_KEY"))


def _aider(target: Target) -> Launch:
    # A .env file outranks variables, and this option outranks that file.
    return Launch(["--set-env", f"OLLAMA_API_BASE={target.root}", "--set-env", f"OPENAI_API_BASE={target.openai}"])


def _opencode(target: Target) -> Launch:
    settings = _opencode_inline()
    for name, url in target.redirected(_BUILT_IN_PROVIDERS | _opencode_providers()).items():
        settings.setdefault("provider", {}).setdefault(name, {}).setdefault("options", {})["baseURL"] = url
    return Launch(env={"OPENCODE_CONFIG_CONTENT": json.dumps(settings)})


def _pi(target: Target) -> Launch:
    providers = _BUILT_IN_PROVIDERS | {"anthropic": "https://api.anthropic.com"} | _pi_providers()
    calls = [
        f"pi.registerProvider({json.dumps(name)}, {json.dumps({'baseUrl': url})});"
        for name, url in target.redirected(providers).items()
    ]
    extension = target.scratch / "recorder.js"
    extension.write_text(f"export default function (pi) {{ {' '.join(calls)} }}\n")
    return Launch(["-e", str(extension)])


_BUILT_IN_PROVIDERS = {
    "anthropic": "https://api.anthropic.com/v1",
    "openai": "https://api.openai.com/v1",
    "openrouter": "https://openrouter.ai/api/v1",
}


@dataclass(frozen=True)
class _Agent:
    launch: Callable[[Target], Launch]
    variables: Sequence[str] = ()  # in which the user may have named the agent's server
    providers: Callable[[], dict[str, str]] | None = None  # for an agent that takes its servers from a file alone


_AGENTS = {
    "claude": _Agent(_claude_code, ["ANTHROPIC_BASE_URL"]),
    "codex": _Agent(_codex, ["OPENAI_BASE_URL"]),
    "qwen": _Agent(_qwen_code, ["OPENAI_BASE_URL"]),
    "aider": _Agent(_aider, ["OLLAMA_API_BASE", "OPENAI_API_BASE"]),
    "opencode": _Agent(_opencode, providers=_opencode_providers),
    "pi": _Agent(_pi, providers=_pi_providers),
}


def _agent(command: Sequence[str]) -> _Agent:
    return _AGENTS.get(Path(command[0]).stem, _Agent(lambda target: Launch()))


def usual_upstream(command: Sequence[str]) -> str | None:
    """Return the server that the user has set for this agent, if that is clear."""
    agent = _agent(command)
    if agent.providers is None:
        return next(filter(None, map(os.environ.get, agent.variables)), None)
    providers = agent.providers()
    named = {url for name, url in providers.items() if any(f"{name}/" in word or name == word for word in command)}
    urls = named or set(providers.values())
    return urls.pop() if len(urls) == 1 else None


def pointed_at(target: Target, command: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Return the command and the environment with which the agent talks to the recorder."""
    agent = _agent(command)
    launch = agent.launch(target)
    env = dict(os.environ)
    if agent.providers is None:
        env |= dict.fromkeys(["OPENAI_BASE_URL", "OPENAI_API_BASE"], target.openai)
        env |= dict.fromkeys(["ANTHROPIC_BASE_URL", "OLLAMA_HOST", "OLLAMA_API_BASE", "OLLAMA_BASE_URL"], target.root)
    not_proxied = ",".join(filter(None, [env.get("no_proxy") or env.get("NO_PROXY"), "127.0.0.1"]))
    env |= dict.fromkeys(["no_proxy", "NO_PROXY"], not_proxied)
    return [command[0], *launch.arguments, *command[1:]], env | launch.env
