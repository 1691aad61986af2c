"""Zero- and few-shot recognition with no training (Tur et al., arXiv:2409.14963).

Every method describes a class by vectors and gives a photo the nearest class. They differ in where
the vectors come from: the class's name (text), captions of its photos (captions), the mean of its
photos (prototypes), or the photos themselves (knn). Reads a data folder; prints top-1.

    python zeroshot.py prototypes --data data/grocery --backbone google/siglip-base-patch16-224
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from sklearn.decomposition import PCA
from sklearn.neighbors import KNeighborsClassifier
from torch import Tensor
from torch.nn.functional import normalize

from checks import leakage, load_data
from cli import UserError, new_parser, note, positive, run_command, write_json
from common import rank_products
from folds import Fold, embed_folds, result, results_table, without_images
from language import TEMPLATES, TextEncoder, caption_images, class_names, read_templates
from plots import umap_figure
from prototypes import class_means
from settings import Settings, add_speed_flags
from sheets import add_columns_flag, read_table, write_table

Results = Iterator[
    tuple[str, list[tuple[Fold, np.ndarray]]]
]  # a method, and (scored fold, ranked classes) for each run


def nearest_class(photos: Tensor, vectors: Tensor, labels: np.ndarray) -> np.ndarray:
    """Five classes for each photo, by the mean of each class's vectors."""
    return rank_products(photos, *class_means(vectors, labels)).products


# ---- Table I: a class is the mean of its name in some templates ----


def text(args: argparse.Namespace, train: Fold, test: Fold, classes: list[str], names: list[str]) -> Results:
    encoder = TextEncoder(args.backbone[0], args.cache_gb)
    encoder.note_lookalikes(names)
    templates = read_templates(args.templates) if args.templates else TEMPLATES
    prompts = encoder.embed([t.replace("{}", name) for t in templates for name in names]).view(
        len(templates), len(names), -1
    )
    subsets = {"one prompt": [0], f"{len(templates)} prompts": list(range(len(templates)))}
    if train.pictures and len(templates) > 1:
        chosen = select_templates(prompts, train.usable())
        subsets[f"{len(chosen)} prompts selected on train"] = chosen
        note("selected: " + " | ".join(templates[i] for i in chosen))
    for method, subset in subsets.items():
        ranked = nearest_class(test.vectors, prompts[subset].sum(dim=0), np.arange(len(names)))
        yield method, [(test, ranked)]
    if args.out:  # for the last subset
        probabilities = (encoder.scale * test.vectors @ normalize(prompts[subset].sum(dim=0)).T).softmax(dim=1)
        with write_table(args.out, ["image", "product_id", "probability"]) as write:
            for picture, best, row in zip(test.pictures, ranked[:, 0], probabilities, strict=True):
                write([picture.path, *(["", ""] if picture.problem else [classes[best], round(float(row[best]), 4)])])
    if args.umap:
        umap_figure(args.umap, test.vectors.numpy(), test.labels, ranked[:, 0], names)


def select_templates(prompts: Tensor, fold: Fold) -> list[int]:
    """Add the template that helps most, for as long as one helps."""

    def top1(subset: list[int]) -> float:
        guesses = (fold.vectors @ normalize(prompts[subset].sum(dim=0)).T).argmax(dim=1)
        return float(np.mean(guesses.numpy() == fold.labels))

    chosen: list[int] = []
    while others := [i for i in range(len(prompts)) if i not in chosen]:
        best = max(others, key=lambda i: top1([*chosen, i]))
        if chosen and top1([*chosen, best]) <= top1(chosen):
            break
        chosen.append(best)
    return chosen


# ---- Table II: a class is the mean of its captions ----


def captions(args: argparse.Namespace, train: Fold, test: Fold, classes: list[str]) -> Results:
    encoder = TextEncoder(args.backbone[0], args.cache_gb)
    if not args.captions.exists():  # one that exists is the user's, perhaps edited
        pictures = train.usable().pictures
        with write_table(args.captions, ["product_id", "image", "caption"]) as write:
            for picture, caption in zip(pictures, caption_images(args.captioner, pictures), strict=True):
                write([picture.product, picture.path, caption])
    note(f"captions: {args.captions}")
    number = {product: i for i, product in enumerate(classes)}
    rows = [row for _, row in read_table(args.captions, ["product_id", "caption"], args.columns)]
    rows = [row for row in rows if row["caption"] and row["product_id"] in number]
    if lacking := sorted({p.product for p in test.usable().pictures} - {row["product_id"] for row in rows}):
        raise UserError(f"{args.captions} has no caption for {', '.join(lacking[:20])}: add them, or name a new file")
    vectors, labels = (
        encoder.embed([row["caption"] for row in rows]),
        np.array([number[row["product_id"]] for row in rows]),
    )
    yield "captions", [(test, nearest_class(test.vectors, vectors, labels))]


# ---- Tables III to V: a class is its photos ----


def prototypes(args: argparse.Namespace, train: Fold, test: Fold) -> Results:
    folds = list(two_folds(train, test, args.pca))
    for shots in args.shots or [None]:
        runs = []
        for reference, scored in folds:
            counts = np.unique(reference.labels, return_counts=True)[1]
            if shots and (short := np.count_nonzero(counts < shots)):
                note(f"{short} of {len(counts)} classes have fewer than {shots} {reference.name} photos")
            for seed in range(args.seeds if shots else 1):
                few = reference.take(draw_shots(reference.labels, shots, seed))
                runs.append((scored, nearest_class(scored.vectors, few.vectors, few.labels)))
        yield f"{shots}-shot prototypes" if shots else "prototypes", runs


def draw_shots(labels: np.ndarray, shots: int | None, seed: int) -> np.ndarray:
    order = np.random.default_rng(seed).permutation(len(labels))
    return np.concatenate([order[labels[order] == label][:shots] for label in np.unique(labels)])


def knn(args: argparse.Namespace, train: Fold, test: Fold) -> Results:
    folds = list(two_folds(train, test, args.pca))
    for k in args.k:
        runs = []
        for reference, scored in folds:
            if k > len(reference.labels):
                raise UserError(f"--k {k}: the {reference.name} split has only {len(reference.labels)} photos")
            votes = KNeighborsClassifier(k).fit(reference.vectors, reference.labels).predict_proba(scored.vectors)
            means, classes = class_means(reference.vectors, reference.labels)
            votes = np.where(votes > 0, votes, (scored.vectors @ means.T).numpy() - 2)  # prototypes fill the top five
            runs.append((scored, classes[np.argsort(-votes, axis=1, kind="stable")[:, :5]]))
        yield f"{k}-NN", runs


def two_folds(train: Fold, test: Fold, dimensions: int | None) -> Iterator[tuple[Fold, Fold]]:
    """(reference, scored), each way round. PCA sees only the reference."""
    for reference, scored in [(train, test)] + ([] if train.trained_on else [(test, train)]):
        reference = reference.usable()
        if dimensions:
            if dimensions > min(reference.vectors.shape):
                raise UserError(
                    f"--pca {dimensions}: these photos and backbones allow at most {min(reference.vectors.shape)}"
                )
            pca = PCA(dimensions, svd_solver="full").fit(reference.vectors.numpy())
            reference, scored = (
                fold._replace(vectors=torch.from_numpy(pca.transform(fold.vectors.numpy())))
                for fold in (reference, scored)
            )
        yield reference, scored


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = new_parser(__doc__)
    methods = parser.add_subparsers(dest="method", required=True)
    for name in ("text", "captions", "prototypes", "knn"):
        method, images_only = methods.add_parser(name), name in ("prototypes", "knn")
        flag = method.add_argument
        flag("--data", type=Path, required=True, metavar="DIR", help="a data folder; train/ and test/ need no catalog")
        flag(
            "--backbone",
            nargs="+" if images_only else 1,
            default=[Settings.backbone],
            metavar="NAME",
            help="hub names, folders or checkpoints, to be joined" if images_only else "a CLIP or SigLIP model",
        )
        flag("--size", type=positive, metavar="PX", help="input side (default: each model's own)")
        flag("--leave-out", type=Path, metavar="FILE", help="images to drop: the paper's cleaned variant")
        flag("--json", type=Path, metavar="FILE", help="top1 is the last row's train -> test")
        if images_only:
            flag("--pca", type=positive, metavar="N", help="reduce to N dimensions")
        if name == "text":
            flag(
                "--templates",
                type=Path,
                metavar="FILE",
                help="one on each line, with {} for the name (default: our 44)",
            )
            flag("--out", type=Path, metavar="CSV", help="each test photo's class and its probability")
            flag("--umap", type=Path, metavar="FILE.png", help="the paper's Figure 4")
        if name == "captions":
            flag(
                "--captions",
                type=Path,
                default=Path("captions.csv"),
                metavar="CSV",
                help="read if it exists, else written (default: captions.csv)",
            )
            flag(
                "--captioner",
                default="Salesforce/blip-image-captioning-base",
                metavar="NAME",
                help="BLIP or BLIP-2 (default: the paper's BLIP)",
            )
        if name == "prototypes":
            flag(
                "--shots",
                type=positive,
                nargs="*",
                metavar="N",
                help="photos for a class; bare, it is 1 5 10 15 20 25 50",
            )
            flag("--seeds", type=positive, default=5, help="draws for each number of shots (default: 5; ours)")
        if name == "knn":
            flag("--k", type=positive, nargs="+", default=[1, 3, 5, 7, 11], help="default: the paper's 1 3 5 7 11")
        add_columns_flag(method)
        add_speed_flags(method)
    args = parser.parse_args(argv)
    if getattr(args, "shots", None) == []:
        args.shots = [1, 5, 10, 15, 20, 25, 50]
    return args


def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    data = load_data(args.data, args.columns, ["train", "test"], need_catalog=False)
    data = without_images(data, args.data, args.leave_out) if args.leave_out else data
    if not data.crops["test"]:
        raise UserError(f"{args.data} has no test photos")
    classes = data.catalog.ids or sorted({p.product for p in data.crops["train"] + data.crops["test"]})
    names = class_names(classes, data.catalog.names) if args.method == "text" else classes
    train, test = embed_folds(data, classes, args.backbone, args.size, args.cache_gb, args.workers)
    results = {
        "text": text(args, train, test, classes, names),
        "captions": captions(args, train, test, classes),
        "prototypes": prototypes(args, train, test),
        "knn": knn(args, train, test),
    }[args.method]  # generators: only this one runs
    rows = [result(method, runs, data.catalog.categories) for method, runs in results]
    print(results_table(rows))
    counts = {"products": len(classes), "unusable": int((test.labels < 0).sum()), "leaked": len(leakage(data, "test"))}
    if counts["unusable"] or counts["leaked"]:
        print(
            f"of the test photos, {counts['unusable']} are unusable and count as misses; "
            f"leakage: {counts['leaked']} are also training or catalog photos"
        )
    if args.json:
        write_json(args.json, rows[-1] | counts | {"rows": rows})


if __name__ == "__main__":
    run_command(main)
