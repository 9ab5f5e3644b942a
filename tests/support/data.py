"""Real traces, recordings and replies, which are not part of the repository."""

import os
import tarfile
from pathlib import Path

import pytest

from support.servers import ROOT


def shared(name):
    file = Path(os.environ.get("LABUTILS_TEST_DATA", ROOT.parent / "shared" / "data")) / name
    if not file.exists():
        pytest.skip(f"needs {name}, in the folder that LABUTILS_TEST_DATA names")
    return file


def unpacked_data(name, folder):
    with tarfile.open(shared(name)) as archive:
        archive.extractall(folder, filter="data")
    return folder
