"""Our own source files as they compute: comments, docstrings, annotations and layout do not count."""

import ast
import hashlib
from pathlib import Path

PACKAGE = Path(__file__).parent
PIXELS_TO_VECTORS = (
    "data/images.py",
    "data/margins.py",
    "model/arithmetic.py",
    "model/backbones.py",
    "model/encoder.py",
    "model/int8.py",
    "model/shortcuts.py",
    "extensions/focus.py",
    "extensions/middle.py",
    "extensions/regions.py",
    "extensions/words.py",
)


def package_fingerprint(patterns: tuple[str, ...]) -> str:
    files = sorted({file for pattern in patterns for file in PACKAGE.glob(pattern)})
    return hashlib.sha256("\0".join(ast.unparse(parsed(file)) for file in files).encode()).hexdigest()[:32]


def parsed(path: Path) -> ast.Module:
    """Without docstrings and type annotations."""
    tree = ast.parse(path.read_bytes())
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node) is not None:
            node.body = node.body[1:] or [ast.Pass()]
        if isinstance(node, ast.FunctionDef):
            node.returns = None
        if isinstance(node, ast.arg):
            node.annotation = None
    return tree
