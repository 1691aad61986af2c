"""The command line of evaluate.py."""

from pathlib import Path

from cat2real.commands.console import Parser, run_command
from cat2real.commands.early import PLAIN_FORMS, check_data, refuse_edits
from cat2real.commands.flags import (
    Flags,
    add_model_flags,
    add_reading_flags,
    add_speed_flags,
    add_unused_flag,
    check_files,
)
from cat2real.data.overwriting import FIGURES, REPORT, check_outputs
from cat2real.errors import UserError
from cat2real.sources import definitions

IN_AN_INDEX = {"rank_products": "an index is searched by cat2real/model/search.py"}


def check_evaluate(doc: str | None, script: str) -> None:
    def check() -> None:
        flags = read_evaluate_flags(doc, script, None)
        if not flags.boxes:
            check_data(flags, catalog=not flags.index)  # an index has its own

    run_command(check)


def read_evaluate_flags(doc: str | None, script: str, argv: list[str] | None) -> Flags:
    parser = Parser(doc)
    flag = parser.add_argument
    add_model_flags(parser).add_argument("--index", type=Path, help="what is deployed: with its calibration and photos")
    flag("--model", help="where the index's checkpoint or backbone is, if it has moved")
    flag("--data", type=Path, help="the data folder (default: the checkpoint's, or the index's)")
    flag("--boxes", type=Path, metavar="FILE", help="with --index: every box of some photos, also of unlisted products")
    flag("--split", choices=["train", "val", "test"], default="test")
    others = "other checkpoints or backbones; the report shows the first"
    flag("--compare", nargs="+", default=[], metavar="MODEL", help=others)
    flag("--subset", type=Path, metavar="FILE", help="also score the crops of these product ids apart")
    flag("--brief", action="store_true", help="leave out the per-category table")
    flag("--json", type=Path, metavar="FILE")
    flag("--report", type=Path, metavar="FILE.html")
    add_unused_flag(parser)
    add_reading_flags(parser)
    add_speed_flags(parser)
    flags = parser.parse_args(argv)
    if flags.backbone and not flags.data:
        raise UserError("give the data folder with --data")
    if flags.index and (flags.compare or flags.size):
        raise UserError("--index scores the index as it is: drop --compare and --size")
    if flags.boxes and not flags.index:
        raise UserError("--boxes scores how an index counts: give it with --index")
    check_files(checkpoint=flags.ckpt, index=flags.index)
    check_outputs(
        [(flags.json, FIGURES), (flags.report, REPORT)],
        [flags.ckpt, flags.index, flags.boxes, flags.subset, *flags.compare],
    )
    unused = PLAIN_FORMS | (IN_AN_INDEX if flags.index else {})
    refuse_edits(definitions(Path(script).with_name("common.py")), unused, flags.allow_unused)
    return flags
