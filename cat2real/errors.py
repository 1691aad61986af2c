"""Mistakes that the user can put right."""

import importlib
from pathlib import Path
from types import ModuleType


class UserError(Exception):
    """The message names the cause and the fix."""


def refuse_newer(path: Path, version: int, newest: int) -> None:
    if version > newest:
        raise UserError(f"{path} has format {version}, and this cat2real reads up to {newest}: upgrade it")


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise UserError(f'this needs {module}: run pip install ".[{extra}]" in the checkout') from None
