"""The limit on prompt tokens that the user agreed to for a paid endpoint. No request may take us past it."""

from pathlib import Path

import msgspec

from labutils.errors import AllowanceSpent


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
