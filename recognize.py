"""Recognise products day to day: index a catalog, find products on shelves, and name them.

python recognize.py --help
"""

from pathlib import Path

from cat2real.commands.console import run_command
from cat2real.commands.early import note_edits
from cat2real.commands.recognize import main

if __name__ == "__main__":
    note_edits(__file__)
    run_command(lambda: main(scripts=Path(__file__).parent))
