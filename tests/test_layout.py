"""The package's shape, its public surface, and its set-up. `make lint` checks the direction of imports."""

import ast
import importlib
import re
import shutil
import subprocess
import sys

import pytest

from support.commands import labutils
from support.runs import shipped
from support.servers import ROOT

PACKAGE = ROOT / "src" / "labutils"
MANUAL = (ROOT / "docs" / "api.md").read_text()
PUBLIC = re.findall(r"^## `([\w.]+)`", MANUAL, re.MULTILINE)


def notebook_code():
    for file in sorted((ROOT / "notebooks").glob("*.ipynb")):
        yield ast.parse("\n".join(cell.source for cell in shipped(file.stem).cells if cell.cell_type == "code"))


def test_no_folder_is_too_full_to_take_in():
    assert len([entry for entry in PACKAGE.iterdir() if not entry.name.startswith((".", "__pycache__"))]) <= 18
    modules = {file.parent: len(list(file.parent.glob("*.py"))) for file in PACKAGE.rglob("__init__.py")}
    assert len(modules) > 10 and max(modules.values()) <= 12


def test_the_manual_lists_every_public_module_and_name():
    with_all = [file for file in PACKAGE.rglob("*.py") if re.search("^__all__", file.read_text(), re.MULTILINE)]
    assert len(with_all) == len(PUBLIC) <= 12
    for name, section in zip(PUBLIC, re.split(r"^## `", MANUAL, flags=re.MULTILINE)[1:], strict=True):
        module = importlib.import_module(name)
        assert all(hasattr(module, member) for member in module.__all__)
        assert [member for member in module.__all__ if not re.search(rf"`{member}\b", section)] == []


def test_notebooks_use_only_public_names():
    used = set()
    for tree in notebook_code():
        modules = {}
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("labutils"):
                for alias in node.names:
                    if f"{node.module}.{alias.name}" in PUBLIC:
                        modules[alias.asname or alias.name] = f"{node.module}.{alias.name}"
                    else:
                        used.add((node.module, alias.name))
            elif isinstance(node, ast.Import):
                modules |= {alias.name: alias.name for alias in node.names if alias.name.startswith("labutils")}
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in modules:
                used.add((modules[node.value.id], node.attr))
    public = {(name, member) for name in PUBLIC for member in importlib.import_module(name).__all__}
    assert len(used) > 40 and used - public == set()


def test_the_library_knows_no_trial_function_by_name():
    calls = [node for tree in notebook_code() for node in ast.walk(tree) if isinstance(node, ast.Call)]
    trials = {call.args[0].id for call in calls if getattr(call.func, "attr", "") in ("measure", "measure_shared")}
    source = "\n".join(file.read_text() for file in PACKAGE.rglob("*.py"))
    assert len(trials) > 10 and [name for name in trials if re.search(rf"\b{name}\b", source)] == []


def test_the_architecture_page_names_only_files_that_exist():
    named = set(re.findall(r"`([\w/]+(?:\.py|\.toml|\.typ|/))`", (ROOT / "docs/architecture.md").read_text()))
    assert (
        len(named) > 30 and [name for name in named if not ((PACKAGE / name).exists() or (ROOT / name).exists())] == []
    )


def test_reading_and_drawing_a_saved_run_loads_no_client(tmp_path):
    code = (
        "import sys, labutils; from labutils import plots; plots.depth_curve(labutils.load_run().samples); "
        "print([name for name in sys.modules if name.startswith(('labutils.clients', 'labutils.servers', 'requests'))])"
    )
    assert labutils(python=["-c", code], cwd=tmp_path, env={"MPLBACKEND": "agg"}).stdout.splitlines()[-1] == "[]"


# Like a real environment, this one works only in the place where it was built.
STAND_IN_BOOTSTRAP = """
import os, pathlib
python = pathlib.Path(".venv/bin/python")
python.parent.mkdir(parents=True)
python.write_text('#!/bin/sh\\ntest "$(pwd -P)" = "%s"\\n' % os.getcwd())
python.chmod(0o755)
"""


@pytest.mark.parametrize("relocate", [shutil.move, shutil.copytree])
def test_set_up_repairs_itself_in_a_checkout_that_was_moved_or_copied(tmp_path, relocate):
    def builds(checkout):
        command = ["make", "report", "CONDA_TOOL="]
        env = {"PATH": f"{sys.prefix}/bin:/usr/bin:/bin"}
        return (
            "Setting up"
            in subprocess.run(command, cwd=checkout, env=env, check=True, capture_output=True, text=True).stdout
        )

    first, second = tmp_path / "first", tmp_path / "Tom's second (2)"
    (first / "scripts").mkdir(parents=True)
    (first / "scripts/bootstrap.py").write_text(STAND_IN_BOOTSTRAP)
    for name in ("Makefile", "environment.yml", "pyproject.toml"):
        shutil.copy(ROOT / name, first)
    assert [builds(first), builds(first)] == [True, False]
    relocate(first, second)
    assert [builds(second), builds(second)] == [True, False]
