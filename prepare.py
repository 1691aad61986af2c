"""Make a data folder: a small generated store, or the Grocery Store Dataset.

python prepare.py demo
"""

from cat2real.commands.console import run_command
from cat2real.commands.prepare import main

if __name__ == "__main__":
    run_command(main)
