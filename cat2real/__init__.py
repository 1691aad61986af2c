"""cat2real tells which catalog products a store photo shows. docs/recognize.md describes `Recognizer`."""

from typing import TYPE_CHECKING, Any

from cat2real.errors import UserError

if TYPE_CHECKING:
    from cat2real.recognition.recognizer import Recognizer

__all__ = ["Recognizer", "UserError"]


def __getattr__(name: str) -> Any:
    """Import torch only when it is needed, so that `--help` answers at once."""
    if name != "Recognizer":
        raise AttributeError(name)
    from cat2real.recognition.recognizer import Recognizer

    return Recognizer
