"""Make a data folder: a small generated store, or the Grocery Store Dataset.

Writes images, catalog.csv, queries.csv, and unseen.txt with products to leave out of training.

    python prepare.py demo --out demo/store
    python prepare.py grocery --out data/grocery
"""

import filecmp
import tempfile
from pathlib import Path

from cat2real.commands.console import Parser
from cat2real.data.catalogs.demo_store import draw_store
from cat2real.data.downloads.grocery import GROCERY, download, write_grocery
from cat2real.errors import UserError


def main(argv: list[str] | None = None) -> None:
    parser = Parser(__doc__)
    parser.add_argument("what", choices=["demo", "grocery"])
    parser.add_argument("--out", type=Path, metavar="DIR", help="default: data/demo or data/grocery")
    parser.add_argument("--source", type=Path, metavar="DIR", help="grocery: a clone to read, with no download")
    parser.add_argument("--url", default=GROCERY, help="grocery: the zip file to download")
    parser.add_argument("--overwrite", action="store_true", help="replace files that are already there")
    flags = parser.parse_args(argv)
    out = flags.out or Path("data", flags.what)
    if (out / "catalog.csv").exists() and not flags.overwrite:
        raise UserError(f"{out} already has a catalog.csv: choose another --out, or pass --overwrite")
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=out) as scratch:
        made = Path(scratch, "made")
        if flags.what == "demo":
            draw_store(made)
        else:
            if not flags.source:
                download(flags.url, Path(scratch))
            write_grocery(flags.source or Path(scratch), made)
        move_in(made, out, flags.overwrite)
    print(f"{out}: {'a generated store' if flags.what == 'demo' else 'the Grocery Store Dataset'}")


def move_in(made: Path, out: Path, overwrite: bool) -> None:
    """Nothing is moved if any file of the user's is in the way. catalog.csv comes last, and marks the end."""
    files = sorted(filter(Path.is_file, made.rglob("*")), key=lambda file: file.name == "catalog.csv")
    targets = {file: out / file.relative_to(made) for file in files}
    for file, target in targets.items():
        if not overwrite and target.exists() and not filecmp.cmp(file, target, shallow=False):
            raise UserError(f"{target} is in the way: choose another --out, or pass --overwrite")
    for file, target in targets.items():
        target.parent.mkdir(parents=True, exist_ok=True)
        file.replace(target)
