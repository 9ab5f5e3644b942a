"""Prompts of a chosen size in tokens, for a server that has no tokenizer to ask.

A conversation is a list of texts: the system prompt, then user and assistant in turn.
"""

import random
import re
import secrets
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain, cycle
from os.path import commonprefix

import msgspec

from labutils.common.filler_words import WORDS

__all__ = ["ANSWER", "ARTICLE_SENTENCE", "LONG_QUESTION", "QUESTION"]

ARTICLE_SENTENCE = "あなたは製造業向けの技術文書レビュアーです。"  # the system prompt that article 1 repeats
QUESTION = "say good"
ANSWER = "good"
LONG_QUESTION = "say every number from one to one thousand, in words"  # keeps a real model talking
_ARTICLE_RUN = re.compile(f"[{ARTICLE_SENTENCE}]+")
# What an edit changes: a word, or one character of the article's sentence, which has no spaces.
_PIECE = re.compile(rf"[{ARTICLE_SENTENCE}]|[^\s{ARTICLE_SENTENCE}]+")
_OTHER_WORD = dict(zip(WORDS, WORDS[1:] + WORDS[:1], strict=True))
_OTHER_PIECE = _OTHER_WORD | dict(zip(ARTICLE_SENTENCE, ARTICLE_SENTENCE[1:] + ARTICLE_SENTENCE[:1], strict=True))


def nonce() -> str:
    """Return a random number that makes a prompt new to any server.

    It is never seeded, as servers keep old prompts. It has only digits, so it always takes the same tokens.
    """
    return f"{secrets.randbelow(10**18):018d}"


def filler(words: int, source: random.Random) -> str:
    """Return filler text. It is made of whole shuffles of the word list, so that its size in tokens is predictable."""
    chosen: list[str] = []
    while len(chosen) < words:
        chosen += source.sample(WORDS, len(WORDS))
    return " ".join(chosen[:words])


def messages(texts: Sequence[str]) -> list[dict[str, str]]:
    roles = chain(["system"], cycle(["user", "assistant"]))
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


@lru_cache(maxsize=1024)
def _words_and_characters(text: str) -> tuple[int, int]:
    rest = _ARTICLE_RUN.sub("", text)
    return len(rest.split()), len(text) - len(rest)


def _whole_pieces(start: str) -> str:
    """Return the start of a text without its last word, which may be the first half of a changed one."""
    if start[-1:] in ARTICLE_SENTENCE:
        return start
    return start.rpartition(" ")[0]


class Sizer(msgspec.Struct, kw_only=True):
    """How one model turns our text into tokens. Sizes from it are expected, never reported."""

    smallest: int  # tokens in [nonce, QUESTION], the template's own included
    per_message: float
    per_word: float
    per_character: float  # of the article's sentence

    def _tokens(self, text: str) -> float:
        words, characters = _words_and_characters(text)
        return words * self.per_word + characters * self.per_character

    def size(self, texts: Sequence[str]) -> int:
        frame = self.smallest - self._tokens(f"nonce {QUESTION}") + (len(texts) - 2) * self.per_message
        return round(frame + sum(map(self._tokens, texts)))

    def _start_of(self, texts: Sequence[str], index: int) -> float:
        # What follows the last text, the assistant's header, is about one message's wrapping.
        return self.size(texts[: index + 1]) - self._tokens(texts[index]) - self.per_message

    def shared(self, before: Sequence[str], after: Sequence[str]) -> int:
        """Return the tokens of `before` that a perfect prefix cache would reuse for `after`."""
        for index, (old, new) in enumerate(zip(before, after, strict=False)):
            if old != new:
                same = _whole_pieces(commonprefix([old, new]))
                if index == 0 and not same:
                    return 0
                return max(0, round(self._start_of(before, index) + self._tokens(same)))
        return min(self.size(before), self.size(after))

    def edit(self, texts: Sequence[str], at_token: int) -> list[str]:
        """Change the text at that token, keeping the size. At the very head, put an X before it all."""
        index, start = 0, self._start_of(texts, 0)
        while index < len(texts) - 1 and start + self._tokens(texts[index]) <= at_token:
            start += self._tokens(texts[index]) + self.per_message
            index += 1
        return [*texts[:index], self._edit_text(texts[index], at_token - start), *texts[index + 1 :]]

    def _edit_text(self, text: str, at_token: float) -> str:
        pieces = list(_PIECE.finditer(text))
        if not pieces:
            return f"X{text}"
        passed = 0.0
        for piece in pieces:
            size = self.per_character if piece[0] in ARTICLE_SENTENCE else self.per_word
            if passed + size / 2 >= at_token:
                break
            passed += size
        changed = _OTHER_PIECE.get(piece[0], f"X{piece[0]}")
        return text[: piece.start()] + changed + text[piece.end() :]
