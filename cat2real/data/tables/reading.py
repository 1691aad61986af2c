"""What the user has told us about their files, and bytes to text."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import chardet

from cat2real.errors import UserError
from cat2real.feedback import note

MAX_BYTES = 500_000_000
ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"]
ENCODINGS += ["cp1250", "cp1251", "cp1252", "gb18030", "big5", "cp932", "cp949"]  # with more, short tables are misread


class Reading(NamedTuple):
    """The flags of these names. Checkpoints and indexes remember them."""

    columns: Sequence[str] | None = None
    encoding: str | None = None
    box_units: str | None = None
    allow_host: Sequence[str] | None = None

    def over(self, remembered: Mapping[str, Any]) -> "Reading":
        """What was not given now is as it was last time."""
        return Reading(*(given or remembered.get(name) for name, given in self._asdict().items()))


PLAINLY = Reading()


def check_size(path: Path) -> None:
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is over the limit of {MAX_BYTES // 10**6} MB: export it with fewer columns")


def read_text(path: Path, code_page: str | None = None) -> str:
    """`code_page` is for a file that is not Unicode, so it never spoils one beside it that is."""
    check_size(path)
    raw = path.read_bytes()
    found = chardet.detect(raw, max_bytes=len(raw) or 1, include_encodings=ENCODINGS)["encoding"] or "utf-8"
    is_older = not found.casefold().startswith(("utf", "ascii"))
    encoding = code_page if code_page and is_older else found
    try:
        text = raw.decode(encoding)
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise UserError(f"{path} is not a text table in {encoding}: save it as CSV in UTF-8")
    if is_older and not code_page:
        note(f"{path} is not in UTF-8, and is read as {encoding}. If its names come out wrong, pass --encoding")
    return text
