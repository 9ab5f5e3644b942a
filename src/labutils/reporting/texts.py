"""The fixed prose of a study's report, which is kept in reports/template/texts.toml."""

from functools import cache

import msgspec

from labutils.common import paths


class Texts(msgspec.Struct, forbid_unknown_fields=True):
    subject: str
    diagram: str
    verdicts: str
    spread: str
    method: str
    method_since_format_2: str
    limits: str
    terms: dict[str, str]


@cache
def texts() -> Texts:
    return msgspec.toml.decode(paths.bundled("reports/template/texts.toml").read_bytes(), type=Texts)
