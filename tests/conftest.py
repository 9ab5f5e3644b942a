import os
import shutil

import matplotlib
import pytest
from hypothesis import settings

from labutils.servers import conda
from support import servers
from support.commands import SMALL, labutils

matplotlib.use("agg")
os.environ["PYTHONPATH"] = str(servers.ROOT / "tests/support/quick_start")
settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "ollama" in item.fixturenames:
            item.add_marker(pytest.mark.server)


@pytest.fixture(autouse=True)
def only_marked_tests_install_programs(request, monkeypatch):
    """This keeps `make test-quick` free of servers and downloads."""
    if not request.node.get_closest_marker("server"):
        monkeypatch.setattr(conda, "install", lambda *_: pytest.fail("Mark this test with `server`."))


@pytest.fixture(scope="session")
def ollama():
    with servers.ollama() as url:
        yield url


@pytest.fixture(scope="session")
def finished_run(ollama, tmp_path_factory):
    """Every notebook, at small size, on a real Ollama. Read it; do not change it."""
    home = tmp_path_factory.mktemp("home of planteduser")
    before = servers.model_names(ollama)
    env = {"HOME": str(home), "USER": "planteduser", "LOGNAME": "planteduser", "PLANTED": "sk-planted-key"}
    env["PYTHONPATH"] = ""  # with the real seaborn
    secrets = ["--api-key-env", "PLANTED", "--header", "X-NW-Conversation-ID: planted-header", "--yes"]
    labutils("study", "--host", ollama, *SMALL, *secrets, "--run", home / "my run", cwd=home, env=env)
    assert servers.model_names(ollama) == before
    return home / "my run"


@pytest.fixture
def run_copy(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "copy")
