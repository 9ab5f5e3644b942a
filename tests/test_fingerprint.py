"""A trial's key follows everything that decides what it sends."""

import importlib
import os
import sys

import pytest

from labutils import LabError
from labutils.measure.notebook.fingerprint import fingerprint


@pytest.fixture
def digest(tmp_path, monkeypatch):
    """Writes a notebook's code and the user's own modules, imports them afresh, and gives the trial's digest."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    written = []

    def forget():
        for name in ("notebook", "helpers", "deeper"):
            sys.modules.pop(name, None)

    def of(notebook, **modules):
        forget()
        for name, code in {"notebook": notebook, **modules}.items():
            written.append(tmp_path / f"{name}.py")
            written[-1].write_text(code)
            os.utime(written[-1], (len(written), len(written)))  # `inspect` goes by the time of a file
        importlib.invalidate_caches()
        return fingerprint(importlib.import_module("notebook").trial).source

    yield of
    forget()


def test_a_trials_key_follows_its_code_and_what_it_names():
    def made(word, size=1):
        def helper():
            return word

        def trial(size=size):
            return helper(), size

        return fingerprint(trial).source

    assert made("a") == made("a")
    assert len({made("a"), made("b"), made(["a"]), made("a", size=2)}) == 4
    with pytest.raises(LabError, match="unnoticed"):
        made(object())


@pytest.mark.parametrize(
    "body",
    [
        "return [size for size in range(3)], size",
        "return (lambda size: size)(1), size",
        "def inner():\n        size = 1\n    return size",
        "global size\n    size += 0",
        "return [size * each for each in range(3)]",
    ],
)
def test_a_global_counts_even_where_an_inner_name_is_the_same(digest, body):
    one, two = (digest(f"size = {size}\ndef trial():\n    {body}\n") for size in (1, 2))
    assert one != two


def test_a_global_that_the_trial_only_shadows_does_not_count(digest):
    one, two = (digest(f"size = {size}\ndef trial():\n    return [size for size in range(3)]\n") for size in (1, 2))
    assert one == two


WAYS_TO_IMPORT = {
    "from": "from helpers import words\ndef trial():\n    return words()",
    "module": "import helpers\ndef trial():\n    return helpers.words()",
    "from, in the trial": "def trial():\n    from helpers import words\n    return words()",
    "module, in the trial": "def trial():\n    import helpers as h\n    return h.words()",
}
HELPERS = {
    "its body": "def words():\n    return VALUE",
    "a constant": "SIZE = VALUE\ndef words():\n    return SIZE",
    "a function that it calls": "def inner():\n    return VALUE\ndef words():\n    return inner()",
    "behind a cache": "import functools\n@functools.cache\ndef words():\n    return VALUE",
    "behind a decorator": "import contextlib\n@contextlib.contextmanager\ndef words():\n    yield VALUE",
    "an object": "import re\nPATTERN = re.compile('VALUE')\ndef words():\n    return PATTERN",
    "a class": "import dataclasses\n@dataclasses.dataclass\nclass words:\n    size: int = VALUE",
    "a further file": "from deeper import inner\ndef words():\n    return inner()",
}


@pytest.mark.parametrize("way", WAYS_TO_IMPORT)
@pytest.mark.parametrize("edited", HELPERS)
def test_an_edit_in_the_users_own_file_counts_and_a_comment_does_not(digest, way, edited):
    def with_value(value, comment=""):
        helpers = HELPERS[edited].replace("VALUE", value) + comment
        return digest(WAYS_TO_IMPORT[way], helpers=helpers, deeper=f"def inner():\n    return {value}")

    assert with_value("1") == with_value("1", "  # a remark") != with_value("2")


def test_an_edit_to_a_function_that_the_trial_does_not_use_costs_no_trials(digest):
    helpers = "def words():\n    return 1\ndef draw():\n    return {}"
    assert len({digest(WAYS_TO_IMPORT["module"], helpers=helpers.format(value)) for value in (1, 2)}) == 1


def test_a_method_of_a_text_counts_with_its_text(digest):
    one, two = (digest(f"fill = '{text} {{}}'.format\ndef trial():\n    return fill(1)") for text in "ab")
    assert one != two


def test_a_file_that_was_edited_after_its_import_is_refused(digest, tmp_path):
    digest(WAYS_TO_IMPORT["from"], helpers="def words():\n    return 1")
    (tmp_path / "helpers.py").write_text("def words():\n    return 22")
    with pytest.raises(LabError, match=r"helpers\.py has changed.*Restart"):
        fingerprint(sys.modules["notebook"].trial)
