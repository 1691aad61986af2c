"""What the user has told us about their files, and bytes to text."""

import codecs
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import chardet

from cat2real.errors import UserError
from cat2real.feedback import note

MAX_BYTES = 500_000_000
ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252", "cp1250", "cp1251"]
ODDS: dict[str | None, float] = {"Windows-1250": 0.75}  # a few Western accents fit it as well as Windows-1252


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


def guess_encoding(raw: bytes) -> str:
    """chardet knows prose. A table's numbers and repeated paths mislead it, so it is shown each word once."""
    if not raw.isascii() and b"\0" not in raw:  # UTF-16 has no words to be found byte by byte
        words = list(dict.fromkeys(word[0] for word in re.finditer(rb"[A-Za-z\x80-\xff]+", raw)))
        other_alphabet = [word for word in words if len(word) > 2 and min(word) > 127]
        raw = b" ".join(words + 8 * other_alphabet)
    guesses = chardet.detect_all(raw, ignore_threshold=True, max_bytes=len(raw) or 1, include_encodings=ENCODINGS)
    return max(guesses, key=lambda guess: guess["confidence"] * ODDS.get(guess["encoding"], 1))["encoding"] or "utf-8"


def read_text(path: Path, code_page: str | None = None) -> str:
    """`code_page` is for a file that is not Unicode, so it never spoils one beside it that is."""
    check_size(path)
    raw = path.read_bytes()
    found = guess_encoding(raw)
    is_older = codecs.lookup(found).name.startswith("cp")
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
