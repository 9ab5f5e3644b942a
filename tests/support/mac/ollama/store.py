"""The installed models. Servers with the same OLLAMA_MODELS share them, and they outlast a server."""

import hashlib
import json
import threading
from dataclasses import asdict, dataclass, field, replace

from support.mac.ollama import ApiError, catalogue
from support.mac.ollama.templates import TEMPLATES
from support.mac.state import write_json


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def full_name(name):
    name = name.lower().removeprefix("registry.ollama.ai/").removeprefix("library/")
    return name if ":" in name else f"{name}:latest"


@dataclass(frozen=True)
class Manifest:
    name: str
    build_id: str
    blob: str
    parameters: dict = field(default_factory=dict)
    go_template: str = ""  # given when the model was created

    @property
    def build(self):
        return catalogue.BUILDS[self.build_id]

    @property
    def digest(self):
        return sha256(json.dumps([self.blob, self.parameters, self.go_template]).encode())

    @property
    def template(self):
        bare_upload = self.build is catalogue.UPLOADED and not self.go_template
        return TEMPLATES["jinja" if bare_upload else self.build.template]

    def details(self):
        build = self.build
        return {
            "parent_model": "",
            "format": "safetensors" if build.is_mlx else "gguf",
            "runner": build.runner,
            "family": build.architecture,
            "families": [build.architecture],
            "parameter_size": build.parameter_size,
            "quantization_level": build.quantization,
        }

    def listing(self):
        return {
            "name": self.name,
            "model": self.name,
            "size": self.build.weights,
            "digest": self.digest,
            "details": self.details(),
        }

    def shown(self):
        architecture = self.build.architecture
        facts = {f"{architecture}.{name}": value for name, value in self.build.facts.items()}
        return {
            "details": self.details(),
            "model_info": {"general.architecture": architecture, **facts},
            "template": self.go_template or self.template.source,
            "parameters": "\n".join(f"{name:30} {value}" for name, value in self.parameters.items()),
            "capabilities": self.build.capabilities,
        }


def _from_library(name):
    return [Manifest(name, build.id, f"sha256:{sha256(build.id.encode())}") for build in catalogue.builds_named(name)]


class Store:
    def __init__(self, state, models_folder):
        self._state = state
        self._path = state.folder / f"models-{sha256(models_folder.encode())[:8]}.json"
        self._lock = threading.Lock()
        self._blobs = set()
        if not self._path.exists():
            names = () if models_folder else state.machine.models  # the user's are in the default folder
            assert all(map(catalogue.builds_named, names)), f"Not all of {names} are in the catalogue."
            self._save([manifest for name in names for manifest in _from_library(name)])

    def _save(self, manifests):
        write_json(self._path, [asdict(manifest) for manifest in manifests])

    def _put(self, name, manifests):
        with self._lock:
            self._save([*manifests, *(other for other in self.manifests() if other.name != name)])

    def manifests(self):
        return [Manifest(**saved) for saved in json.loads(self._path.read_text())]

    def tags(self):
        """A name has one row for each runner that it is installed for, in the order of their digests."""
        return [manifest.listing() for manifest in sorted(self.manifests(), key=lambda one: (one.name, one.digest))]

    def find(self, name):
        for manifest in self.manifests():
            if manifest.name == full_name(name):
                return manifest
        raise ApiError(404, f"model '{name}' not found")

    def pull(self, name):
        """Install the build that a Mac prefers, and yield the progress lines."""
        yield {"status": "pulling manifest"}
        builds = _from_library(full_name(name))
        if not builds:
            yield {"error": "pull model manifest: file does not exist"}
            return
        manifest = builds[0]
        layer = {"status": f"pulling {manifest.blob[7:19]}", "digest": manifest.blob, "total": manifest.build.weights}
        yield layer
        for quarter in range(1, 5):
            yield layer | {"completed": layer["total"] * quarter // 4}
        self._put(manifest.name, [manifest])
        self._state.log("pulls", model=manifest.name)
        for status in ["verifying sha256 digest", "writing manifest", "success"]:
            yield {"status": status}

    def has_blob(self, digest):
        return digest in self._blobs

    def add_blob(self, digest, data):
        if digest != f"sha256:{sha256(data)}":
            raise ApiError(400, "digest mismatch")
        self._blobs.add(digest)

    def create(self, recipe):
        name, blobs = full_name(recipe["model"]), list(recipe.get("files", {}).values())
        if recipe.get("from"):
            parent = self.find(recipe["from"])
        elif blobs and self.has_blob(blobs[0]):
            parent = Manifest(name, catalogue.UPLOADED.id, blobs[0])
        else:
            raise ApiError(400, "neither 'from' nor an uploaded file was given")
        parameters = parent.parameters | recipe.get("parameters", {})
        go_template = recipe.get("template", parent.go_template)
        self._put(name, [replace(parent, name=name, parameters=parameters, go_template=go_template)])

    def delete(self, name):
        self._put(self.find(name).name, [])
