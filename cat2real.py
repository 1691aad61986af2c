"""The installed entry points: `cat2real stage1 ...` runs stage1.py, and Python gets `Recognizer`."""

import importlib
import runpy
import sys
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
COMMANDS = ("prepare", "stage1", "stage2", "stage3", "evaluate", "recognize", "zeroshot")


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] not in COMMANDS:
        print(f"usage: cat2real {'|'.join(COMMANDS)} [--help] ...")
        sys.exit(0 if sys.argv[1:] in (["-h"], ["--help"]) else 2)
    sys.path.insert(0, str(HERE))
    runpy.run_path(str(HERE / f"{sys.argv.pop(1)}.py"), run_name="__main__")


def __getattr__(name: str) -> Any:
    """Import the flat modules without taking names such as `settings` from the caller's program."""
    if name not in ("Recognizer", "UserError"):
        raise AttributeError(name)
    ours = {path.stem for path in HERE.glob("*.py")} - {"cat2real"}
    theirs = {module: sys.modules.pop(module) for module in ours & sys.modules.keys()}
    sys.path.insert(0, str(HERE))
    try:
        module = importlib.import_module("recognizer")
    finally:
        sys.path.remove(str(HERE))
        for module_name in ours:
            sys.modules.pop(module_name, None)
        sys.modules.update(theirs)
    globals().update(Recognizer=module.Recognizer, UserError=module.UserError)
    return globals()[name]
