"""The installed command: `cat2real stage1 ...` runs stage1.py. A wheel carries the scripts in cat2real/scripts."""

import runpy
import sys
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent.parent
SCRIPTS = ("prepare", "stage1", "stage2", "stage3", "evaluate", "recognize", "zeroshot")


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] not in SCRIPTS:
        print(f"usage: cat2real {'|'.join(SCRIPTS)} [--help] ...")
        sys.exit(0 if sys.argv[1:] in (["-h"], ["--help"]) else 2)
    folder = PACKAGE / "scripts" if (PACKAGE / "scripts").is_dir() else PACKAGE.parent  # a wheel, or the checkout
    sys.path.insert(0, str(folder))
    runpy.run_path(str(folder / f"{sys.argv.pop(1)}.py"), run_name="__main__")
