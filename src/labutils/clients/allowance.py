"""The limit on prompt tokens that the user agreed to for a paid endpoint. No request may take us past it."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from labutils.common.consent import agreed
from labutils.common.errors import AllowanceSpent, LabError


class Allowance(msgspec.Struct, frozen=True):
    tokens: int
    ledger: str  # a file with one amount a line, so that a study and its notebooks count together

    def reserve(self, most: int) -> None:
        """Count a request before it is sent, at the most tokens that it can hold."""
        if sum(map(int, Path(self.ledger).read_text().split())) + most > self.tokens:
            raise AllowanceSpent(
                f"The next request could pass the {self.tokens:,} prompt tokens that you agreed to, so it was not "
                "sent. Run the command again to agree to more; finished trials are kept."
            )
        self._book(most)

    def give_back(self, unused: int) -> None:
        self._book(-unused)

    def _book(self, tokens: int) -> None:
        with Path(self.ledger).open("a") as file:
            file.write(f"{tokens}\n")


@contextmanager
def ask_for_allowance(tokens: int, yes: bool) -> Iterator[Allowance]:
    """Ask before using a paid endpoint, unless `yes`, and yield the limit that every request is then held to."""
    print(f"This endpoint may charge for tokens. At most {tokens:,} prompt tokens will be sent.")
    if not (yes or agreed("Send them?")):
        raise LabError("No prompt was sent. Add --yes to go ahead, or ask for less.")
    with tempfile.NamedTemporaryFile() as ledger:
        yield Allowance(tokens, ledger.name)
