"""Real servers and a real pretrained model, for tests and benchmarks. They never touch the user's own Ollama."""

import json
import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import requests

from labutils.servers import builtin_model, conda
from labutils.servers.private_server import running_llama_server, running_ollama

ROOT = Path(__file__).parents[2]
TOOLS = ROOT / ".labutils" / "tests"
SMOLLM = "smollm2-135m"
SMOLLM_SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATML = "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}<|im_start|>assistant\n"


def program(package, name):
    with mock.patch.dict(os.environ, LABUTILS_HOME=str(TOOLS)):
        return str(conda.install(package, name))


@contextmanager
def ollama(home=TOOLS / "home", **env):
    home.mkdir(parents=True, exist_ok=True)
    env |= {"HOME": str(home), "OLLAMA_MODELS": str(home / "models")}
    with (
        tempfile.NamedTemporaryFile() as log,
        running_ollama(program("ollama", "ollama"), env, Path(log.name)) as address,
    ):
        yield address.url


@contextmanager
def llama_server(model, *flags):
    with tempfile.NamedTemporaryFile() as log:
        with mock.patch.dict(os.environ, LABUTILS_HOME=str(TOOLS)):
            starting = running_llama_server(model, flags, Path(log.name))
        with starting as address:
            yield address.url


def builtin_gguf(form="plain"):
    TOOLS.mkdir(parents=True, exist_ok=True)
    return builtin_model.write(TOOLS / ("builtin.gguf" if form == "plain" else f"builtin-{form}.gguf"), form)


def model_names(url):
    return sorted(model["name"] for model in requests.get(f"{url}/api/tags").json()["models"])


def import_smollm(url):
    """Returns the GGUF file that Ollama converts it to. That import is gone from Ollama 0.34.1."""
    if f"{SMOLLM}:latest" not in model_names(url):
        from huggingface_hub import snapshot_download

        folder = TOOLS / "smollm"
        snapshot_download(SMOLLM_SOURCE, local_dir=folder, allow_patterns=["*.json", "*.txt", "model.safetensors"])
        (folder / "Modelfile").write_text(f'FROM .\nTEMPLATE """{CHATML}"""\n')
        _create(url, SMOLLM, folder)
    modelfile = requests.post(f"{url}/api/show", json={"model": SMOLLM}).json()["modelfile"]
    return Path(next(line[5:] for line in modelfile.splitlines() if line.startswith("FROM ")))


def import_smollm_with_context(url, context):
    """The same weights, declaring a longer context than they were trained for. They time reading, and answer badly."""
    import_smollm(url)
    name, folder = f"{SMOLLM}-{context // 1024}k", TOOLS / "smollm-longer"
    if f"{name}:latest" not in model_names(url):
        shutil.copytree(TOOLS / "smollm", folder, dirs_exist_ok=True)
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": context}))
        _create(url, name, folder)
    return name


def _create(url, name, folder):
    env = os.environ | {"OLLAMA_HOST": url}
    subprocess.run([program("ollama", "ollama"), "create", name], cwd=folder, env=env, check=True)
