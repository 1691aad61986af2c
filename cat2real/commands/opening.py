"""The Recognizer that a command line asks for."""

from cat2real.commands.flags import Flags
from cat2real.recognition.recognizer import Recognizer


def open_recognizer(flags: Flags) -> Recognizer:
    """Not every command has every flag."""
    given = vars(flags)
    return Recognizer(
        flags.index,
        given.get("model"),
        given.get("cache_gb", 0),
        flags.workers,
        detector=given.get("detector"),
        device=flags.device,
        arithmetic=flags.arithmetic,
    )
