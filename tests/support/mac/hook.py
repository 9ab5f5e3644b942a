"""An import hook that shows the simulated Mac to the product's modules, and to no others.

It acts once a module has run. So it does not reach `from time import sleep`, an import inside a function,
or a value that a module works out while it is being imported.
"""

import sys
from importlib.machinery import PathFinder, SourceFileLoader

from support.mac import libraries


class Finder:
    def __init__(self, state):
        self._state = state
        self._proxies = libraries.proxies(state)

    def find_spec(self, name, path=None, target=None):
        if name.partition(".")[0] != "labutils":
            return None
        spec = PathFinder.find_spec(name, path, target)
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = Loader(name, spec.origin, self._patch)
        return spec

    def _patch(self, module):
        names, state = vars(module), self._state
        for library, proxy in self._proxies.items():
            if names.get(library.__name__) is library:
                names[library.__name__] = proxy

        # These lead to the real Ollama, so they are replaced in whichever module holds them.
        installed = state.machine.ollama != "absent"
        stand_ins = {
            "DEFAULT_HOST": state.host,
            "MAC_APP": state.ollama_program if installed else state.folder / "no Ollama.app",
            "users_ollama": lambda: str(state.ollama_program) if installed else None,
        }
        names.update({name: value for name, value in stand_ins.items() if name in names})
        if module.__name__ == "labutils.servers.conda":
            module.install = self._install

    def _install(self, package, program):
        self._state.log("installs", package=package)
        if program != "ollama":
            raise NotImplementedError(f"The simulated Mac cannot install {package}.")
        return self._state.ollama_program


class Loader(SourceFileLoader):
    def __init__(self, name, path, patch):
        super().__init__(name, path)
        self._patch = patch

    def exec_module(self, module):
        super().exec_module(module)
        self._patch(module)


def install(state):
    sys.meta_path.insert(0, Finder(state))
