"""Works out which kind of server answers at an address, and returns the client for it."""

from labutils.clients.address import Address
from labutils.clients.base import Client
from labutils.clients.http import LOOKUP_TIMEOUT_S, Http
from labutils.clients.ollama import Ollama, OllamaV1
from labutils.clients.openai import OpenAI
from labutils.common.errors import LabError, ServerGone
from labutils.runs.server_facts import ServerInfo

_KIND_BY_OWNER = {
    "llamacpp": "llama-server",
    "vllm": "vllm",
    "sglang": "sglang",
    "organization_owner": "lm-studio",
    "deepseek": "deepseek",
}
_VERSION_AT = {
    "llama-server": ("props", "build_info"),
    "vllm": ("version", "version"),
    "sglang": ("get_server_info", "version"),
}


def client_for(address: Address) -> Client:
    try:
        return _detect(Http(address))
    except ServerGone:
        raise ServerGone(
            f"No server answers at {address.url}. Start it, or correct --host or OLLAMA_HOST. "
            "With neither set, a private Ollama is started for you."
        ) from None


def _detect(http: Http) -> Client:
    url = http.address.url
    root = url.removesuffix("/v1")
    if version := (http.find(f"{root}/api/version") or {}).get("version"):
        client, kind = (Ollama, "ollama") if url == root else (OllamaV1, "ollama-v1")
        return client(http, root, ServerInfo(kind=kind, version=str(version)))
    for api in (f"{root}/v1", root):
        with http.open("GET", f"{api}/models", timeout=LOOKUP_TIMEOUT_S) as response:
            if response.status_code in (401, 403):
                http.check(response)
            plain_python = response.headers.get("Server", "").startswith("BaseHTTP")
        listed = (http.find(f"{api}/models") or {}).get("data")
        if isinstance(listed, list):
            owners = {model.get("owned_by") for model in listed}
            owner = "a gateway" if len(owners) > 1 else next(iter(owners), None)
            kind = _KIND_BY_OWNER.get(owner or "", "mlx-lm" if plain_python and not owner else "openai")
            if kind in _VERSION_AT:
                path, field = _VERSION_AT[kind]
                version = (http.find(f"{root}/{path}") or {}).get(field)
            return OpenAI(http, api, ServerInfo(kind=kind, version=str(version or "unknown")))
    raise LabError(f"What answers at {url} is neither Ollama nor an OpenAI-style server. Check the address.")
