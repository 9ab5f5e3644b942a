"""A tokenizer in which a word is a token, and the article's Japanese sentence takes 0.8 tokens a character."""

import re
import sys
from functools import lru_cache

_TOKEN = re.compile(r" *(?:[A-Za-z0-9_]+|<\|\w+\|>|</?\w+>|[\u3041-\u3096]{1,2}|[^ ])")
_BLOCK = 512


def tokenize(text):
    tokens = []
    for line in text.splitlines(keepends=True):
        tokens += _tokenize_line(line)
    return tokens


@lru_cache(maxsize=512)  # a conversation sends its earlier lines again with every turn
def _tokenize_line(line):
    return tuple(map(sys.intern, _TOKEN.findall(line)))


def shared_length(first, second):
    """Return the length of the prefix that two lists share."""
    shortest, shared = min(len(first), len(second)), 0
    while shared + _BLOCK <= shortest and first[shared : shared + _BLOCK] == second[shared : shared + _BLOCK]:
        shared += _BLOCK
    while shared < shortest and first[shared] == second[shared]:
        shared += 1
    return shared
