"""cat2real tells which catalog products a store photo shows. docs/recognize.md and docs/audit.md describe these."""

import importlib
from typing import TYPE_CHECKING, Any

from cat2real.errors import UserError

if TYPE_CHECKING:
    from cat2real.audit.auditor import Auditor
    from cat2real.recognition.recognizer import Recognizer
    from cat2real.reports.audit import write_audit

__all__ = ["Auditor", "Recognizer", "UserError", "write_audit"]
MODULES = {"Auditor": "audit.auditor", "Recognizer": "recognition.recognizer", "write_audit": "reports.audit"}


def __getattr__(name: str) -> Any:
    """Import torch only when it is needed, so that `--help` answers at once."""
    if name not in MODULES:
        raise AttributeError(name)
    return getattr(importlib.import_module(f"cat2real.{MODULES[name]}"), name)
