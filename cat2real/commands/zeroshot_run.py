"""zeroshot.py, once its flags are read."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cat2real.commands.console import table
from cat2real.commands.flags import Flags, reading_of
from cat2real.data.catalogs import data_folder
from cat2real.data.images.copies import copies_among
from cat2real.data.loading import Data, load_data
from cat2real.data.tables import read_table
from cat2real.data.writing import write_json, write_table
from cat2real.errors import UserError
from cat2real.feedback import note
from cat2real.model.checkpoints import load_model
from cat2real.reports.plots import umap_figure
from cat2real.zeroshot import methods
from cat2real.zeroshot.folds import Fold, embed_folds, figures_of, without_images
from cat2real.zeroshot.language import TEMPLATES, TextEncoder, caption_images, class_names, read_templates


def run(flags: Flags) -> None:
    data = load_data(flags.data, reading_of(flags), ["train", "test"], need_catalog=False)
    if flags.leave_out:
        data = without_images(data, data_folder(flags.data), flags.leave_out, reading_of(flags))
    if not data.crops["test"]:
        raise UserError(f"{flags.data} has no test photos")
    classes = data.catalog.ids or sorted({p.product for p in data.crops["train"] + data.crops["test"]})
    names = class_names(classes, data.catalog.names) if flags.method == "text" else classes
    models = ((name, load_model(name, flags.size, flags.device)) for name in flags.backbone)
    train, test = embed_folds(data, classes, models, flags.cache_gb, flags.workers, flags.arithmetic)
    if flags.method == "text":
        results = by_text(flags, train, test, classes, names)
    elif flags.method == "captions":
        results = by_captions(flags, train, test, classes)
    else:
        folds = list(methods.two_folds(train, test, flags.pca))
        is_knn = flags.method == "knn"
        results = list(
            methods.knn(folds, flags.k) if is_knn else methods.prototypes(folds, flags.shots or [None], flags.seeds)
        )
    show(
        flags,
        [figures_of(result.method, result.runs, data.catalog.categories) for result in results],
        data,
        test,
        classes,
    )


def by_text(flags: Flags, train: Fold, test: Fold, classes: list[str], names: list[str]) -> list[methods.Result]:
    """--out and --umap are of the last row."""
    encoder = TextEncoder(flags.backbone[0], flags.cache_gb, flags.device)
    encoder.note_lookalikes(names)
    templates = read_templates(flags.templates, flags.encoding) if flags.templates else TEMPLATES
    results = list(methods.text(encoder, templates, names, train, test))
    answers, probabilities = results[-1].runs[0][1][:, 0], results[-1].probabilities
    if flags.out and probabilities is not None:
        with write_table(flags.out, ["image", "product_id", "probability"]) as write:
            for picture, best, row in zip(test.pictures, answers, probabilities, strict=True):
                write([picture.path, *(["", ""] if picture.problem else [classes[best], round(float(row[best]), 4)])])
    if flags.umap:
        umap_figure(flags.umap, test.vectors.numpy(), test.labels, answers, names)
    return results


def by_captions(flags: Flags, train: Fold, test: Fold, classes: list[str]) -> list[methods.Result]:
    encoder = TextEncoder(flags.backbone[0], flags.cache_gb, flags.device)
    if not flags.captions.exists():  # one that exists is the user's, perhaps edited
        pictures = train.usable().pictures
        with write_table(flags.captions, ["product_id", "image", "caption"]) as write:
            for picture, caption in zip(pictures, caption_images(flags.captioner, pictures, flags.device), strict=True):
                write([picture.product, picture.path, caption])
    note(f"captions: {flags.captions}")
    number = {product: i for i, product in enumerate(classes)}
    rows = [row.values for row in read_table(flags.captions, ["product_id", "caption"], reading_of(flags))]
    rows = [row for row in rows if row["caption"] and row["product_id"] in number]
    if lacking := sorted({p.product for p in test.usable().pictures} - {row["product_id"] for row in rows}):
        raise UserError(f"{flags.captions} has no caption for {', '.join(lacking[:20])}: add them, or name a new file")
    labels = np.array([number[row["product_id"]] for row in rows])
    return list(methods.captions(encoder, [row["caption"] for row in rows], labels, test))


def show(flags: Flags, rows: Sequence[dict[str, Any]], data: Data, test: Fold, classes: list[str]) -> None:
    def cells(row: dict[str, Any]) -> list[object]:
        spread = f"{row['mean']:.1f} ± {row['std']:.1f}" if row["runs"] > 1 else ""
        return [row["method"], row["top1"], "" if row["test_to_train"] is None else row["test_to_train"], spread]

    print(table(["method", "train -> test", "test -> train", "mean ± sd"], map(cells, rows)))
    leaked = copies_among(data.crops["test"], data.crops["train"] + data.catalog.images)
    counts = {"products": len(classes), "unusable": int((test.labels < 0).sum()), "leaked": len(leaked)}
    if counts["unusable"] or counts["leaked"]:
        print(
            f"of the test photos, {counts['unusable']} are unusable and count as misses; "
            f"leakage: {counts['leaked']} are also training or catalog photos"
        )
    if flags.json:
        write_json(flags.json, rows[-1] | counts | {"rows": rows})
