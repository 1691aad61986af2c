"""Source files as they compute, so that an edit is never ignored, nor answered from an earlier run's files.

Comments, docstrings, annotations and layout do not count.
"""

import ast
import hashlib
import sys
from collections.abc import Iterable
from pathlib import Path
from types import CodeType

from cat2real.errors import UserError

PACKAGE = Path(__file__).parent
PIXELS_TO_VECTORS = (
    "data/images/__init__.py",
    "data/images/decoding.py",
    "data/images/margins.py",
    "model/arithmetic.py",
    "model/backbones.py",
    "model/encoder.py",
    "model/int8.py",
    "model/middle.py",
    "model/netvlad.py",
    "model/pruning.py",
)
FOR_TRAINING = "data/images/scenes.py", "model/context.py", "model/correction.py", "model/open_set.py", "training/*.py"
TRAINING = PIXELS_TO_VECTORS + FOR_TRAINING

# The parts of common.py that something in the package can take the place of, each with its digest when unedited.
UNEDITED = {
    "read_dataset": "1ae23f89",
    "augment": "ccb98d66",
    "render": "aa8d24b8",
    "Encoder": "5ef44648",
    "rank_products": "332018a8",
    "squared_distance": "5834c66a",
    "triplet_loss": "3ebfd944",
    "triplet_losses": "a46c2c52",
    "plain_backward": "99d70f20",
    "Dataset": "b8b949a3",
    "similarities": "b6a4530e",
    "Similarities": "b6d7daa7",
    "image_similarity": "7afa3771",
    "neighbor_count": "ddaa6717",
    "product_similarity": "0d4aa58e",
}
Definitions = dict[str, str]  # the source of a file's statements, by the name that they bind


def package_fingerprint(patterns: Iterable[str]) -> str:
    files = set[Path]()
    for pattern in patterns:
        if not (found := set(PACKAGE.glob(pattern))):
            raise UserError(f"{PACKAGE / pattern} is missing. If it has moved, say where to in cat2real/sources.py")
        files |= found
    return hashlib.sha256("\0".join(ast.unparse(parsed(file)) for file in sorted(files)).encode()).hexdigest()[:32]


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


def definitions(path: Path) -> Definitions:
    """Of a top-level file. A function that has been replaced in memory, as in a notebook, counts as edited."""
    module, found = sys.modules.get(path.stem), Definitions()
    for statement in parsed(path).body:
        targets = [node for target in getattr(statement, "targets", []) for node in ast.walk(target)]
        names = [node.id for node in targets if isinstance(node, ast.Name)] or [getattr(statement, "name", "")]
        for name in names:
            found[name] = found.get(name, "") + ast.unparse(statement) + "\n"
            code = getattr(getattr(module, name, None), "__code__", None)
            if code and isinstance(statement, ast.FunctionDef) and Path(code.co_filename).name != path.name:
                found[name] += repr(compiled(code)) + "\n"
    return found


def compiled(code: CodeType) -> list[object]:
    constants = [compiled(value) if isinstance(value, CodeType) else repr(value) for value in code.co_consts]
    return [code.co_code.hex(), code.co_names, constants]


def reached_from(names: list[str], known: Definitions) -> Definitions:
    """These definitions, and all others of the file that they lead to by name."""
    reached = list(names)
    for current in reached:
        words = {node.id for node in ast.walk(ast.parse(known[current])) if isinstance(node, ast.Name)}
        reached += sorted((words & known.keys()) - {*reached})
    return {name: known[name] for name in reached}


def edited(known: Definitions) -> set[str]:
    """Those of UNEDITED that a user has changed."""
    return {name for name, expected in UNEDITED.items() if name in known and digest(known[name]) != expected}


def digest(source: str) -> str:
    """Of the syntax tree's nodes, names and values, which are the same in every version of Python."""
    nodes = [
        [type(node).__name__, *(value for _, value in ast.iter_fields(node) if isinstance(value, str | int | float))]
        for node in ast.walk(ast.parse(source))
    ]
    return hashlib.sha256(repr(nodes).encode()).hexdigest()[:8]
