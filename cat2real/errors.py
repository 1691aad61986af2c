"""Mistakes that the user can put right."""

import importlib
from types import ModuleType


class UserError(Exception):
    """The message names the cause and the fix."""


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise UserError(f'this needs {module}: run pip install ".[{extra}]" in the checkout') from None
