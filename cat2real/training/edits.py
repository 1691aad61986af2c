"""Fingerprints of the method's code, so that an edit is never answered from an earlier run's files.

Comments, docstrings and layout do not count.
"""

import ast
from collections.abc import Mapping
from pathlib import Path
from types import CodeType
from typing import Any

from cat2real.model.encoder import fingerprint
from cat2real.sources import PIXELS_TO_VECTORS, package_fingerprint, parsed

Namespace = Mapping[str, Any]  # a module's globals
TRAINING = (*PIXELS_TO_VECTORS, "extensions/*.py", "training/*.py")


def method_fingerprint(*modules: Namespace) -> str:
    """Of these top-level files, and of what the package adds to them in training."""
    return fingerprint([], [[definitions(module) for module in modules], package_fingerprint(TRAINING)])


def similarities_fingerprint(module: Namespace) -> str:
    """Of common.py's dataset and `similarities`, and of all else in that file that they lead to by name."""
    known, reached = definitions(module), ["Dataset", "similarities"]
    for current in reached:
        words = {node.id for node in ast.walk(ast.parse(known[current])) if isinstance(node, ast.Name)}
        reached += sorted((words & known.keys()) - {*reached})
    return fingerprint([], [known[name] for name in reached])


def definitions(module: Namespace) -> dict[str, str]:
    """The source of each statement, by the name that it binds. A function replaced in memory counts too."""
    found: dict[str, str] = {}
    for statement in parsed(Path(module["__file__"])).body:
        targets = [
            node.id
            for target in getattr(statement, "targets", [])
            for node in ast.walk(target)
            if isinstance(node, ast.Name)
        ]
        for name in targets or [getattr(statement, "name", "")]:
            found[name] = found.get(name, "") + ast.unparse(statement) + "\n"
            code = getattr(module.get(name), "__code__", None)
            if code and code.co_filename != module["__file__"]:
                found[name] += repr(compiled(code)) + "\n"
    return found


def compiled(code: CodeType) -> list[object]:
    constants = [compiled(value) if isinstance(value, CodeType) else repr(value) for value in code.co_consts]
    return [code.co_code.hex(), code.co_names, constants]
