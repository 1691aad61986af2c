"""The second paper: zero- and few-shot recognition with no training. See cat2real/zeroshot/methods.py.

python zeroshot.py prototypes --data data/grocery
"""

from cat2real.commands.console import run_command
from cat2real.commands.early import note_edits
from cat2real.commands.zeroshot import main

if __name__ == "__main__":
    note_edits(__file__)
    run_command(main)
