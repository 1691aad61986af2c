"""The second paper's Tables I to V, through zeroshot.py. Other flags, such as --leave-out, pass on.

python -m experiments.zeroshot_tables --data data/grocery
"""

import tempfile
from pathlib import Path

from cat2real.commands import zeroshot
from cat2real.commands.console import Parser, run_command
from cat2real.data.catalogs import read_catalog
from cat2real.data.tables.reading import read_text
from cat2real.data.writing import write_table
from cat2real.training.settings import DEFAULT_BACKBONE


def descriptions(data: Path, path: Path) -> None:
    """Grocery keeps a description beside each packshot. They stand in for captions."""
    with write_table(path, ["product_id", "caption"]) as write:
        for image in read_catalog(data).images:
            write([image.product, read_text(Path(image.path.replace("_Iconic.jpg", "_Description.txt"))).strip()])


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the Grocery Store Dataset")
    parser.add_argument("--language", default=DEFAULT_BACKBONE, help="in the place of the paper's CLIP")
    parser.add_argument("--vision", default="facebook/dinov2-small", help="in the place of its DINOv2 base")
    args, others = parser.parse_known_args()
    one, other = args.language, args.vision
    with tempfile.TemporaryDirectory() as folder:
        descriptions(args.data, Path(folder, "descriptions.csv"))
        for title, method, *flags in [
            ("I. Prompts", "text", one),
            (
                "II. The retailer's descriptions as captions",
                "captions",
                one,
                "--captions",
                f"{folder}/descriptions.csv",
            ),
            ("III. Prototypes", "prototypes", one),
            ("III. k-NN", "knn", one),
            ("IV. Few-shot prototypes", "prototypes", one, "--shots"),
            ("V. DINOv2 alone", "prototypes", other),
            ("V. Joined", "prototypes", one, other),
            ("V. Joined, PCA to 1024", "prototypes", one, other, "--pca", "1024"),
            ("V. Joined, PCA to 512", "prototypes", one, other, "--pca", "512"),
        ]:
            print(f"\nTable {title}\n", flush=True)
            zeroshot.main([method, "--data", str(args.data), "--backbone", *flags, *others])


if __name__ == "__main__":
    run_command(main)
