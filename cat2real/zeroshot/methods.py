"""Zero- and few-shot recognition with no training (Tur et al., arXiv:2409.14963).

Every method describes a class by vectors and gives a photo the nearest class. They differ in where
the vectors come from: the class's name (text), captions of its photos (captions), the mean of its
photos (prototypes), or the photos themselves (knn).
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from sklearn.decomposition import PCA
from sklearn.neighbors import KNeighborsClassifier
from torch import Tensor
from torch.nn.functional import normalize

from cat2real.errors import UserError
from cat2real.feedback import note
from cat2real.model.correction import prototypes_of
from cat2real.model.search import search
from cat2real.zeroshot.folds import Fold
from cat2real.zeroshot.language import TextEncoder


class Result(NamedTuple):
    method: str
    runs: list[tuple[Fold, np.ndarray]]  # for each fold and seed: what was scored, and its ranked classes
    probabilities: Tensor | None = None  # of the text method: [photos, classes]


def nearest_class(photos: Tensor, vectors: Tensor, labels: np.ndarray) -> np.ndarray:
    """Five classes for each photo, by the mean of each class's vectors."""
    return search(photos, *prototypes_of(vectors, labels)).products


# ---- Table I: a class is the mean of its name in some templates ----


def text(
    encoder: TextEncoder, templates: Sequence[str], names: Sequence[str], train: Fold, test: Fold
) -> Iterator[Result]:
    texts = [template.replace("{}", name) for template in templates for name in names]
    prompts = encoder.embed(texts).view(len(templates), len(names), -1)
    subsets = {"one prompt": [0], f"{len(templates)} prompts": list(range(len(templates)))}
    if train.pictures and len(templates) > 1:
        chosen = select_templates(prompts, train.usable())
        subsets[f"{len(chosen)} prompts selected on train"] = chosen
        note("selected: " + " | ".join(templates[i] for i in chosen))
    for method, subset in subsets.items():
        classes = prompts[subset].sum(dim=0)
        probabilities = (encoder.scale * test.vectors @ normalize(classes).T).softmax(dim=1)
        yield Result(method, [(test, nearest_class(test.vectors, classes, np.arange(len(names))))], probabilities)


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


def captions(encoder: TextEncoder, texts: Sequence[str], labels: np.ndarray, test: Fold) -> Iterator[Result]:
    yield Result("captions", [(test, nearest_class(test.vectors, encoder.embed(texts), labels))])


# ---- Tables III to V: a class is its photos ----


def prototypes(folds: list[tuple[Fold, Fold]], numbers_of_shots: Sequence[int | None], seeds: int) -> Iterator[Result]:
    for shots in numbers_of_shots:
        runs = []
        for reference, scored in folds:
            counts = np.unique(reference.labels, return_counts=True)[1]
            if shots and (short := np.count_nonzero(counts < shots)):
                note(f"{short} of {len(counts)} classes have fewer than {shots} {reference.name} photos")
            for seed in range(seeds if shots else 1):
                few = reference.take(draw_shots(reference.labels, shots, seed))
                runs.append((scored, nearest_class(scored.vectors, few.vectors, few.labels)))
        yield Result(f"{shots}-shot prototypes" if shots else "prototypes", runs)


def draw_shots(labels: np.ndarray, shots: int | None, seed: int) -> np.ndarray:
    order = np.random.default_rng(seed).permutation(len(labels))
    return np.concatenate([order[labels[order] == label][:shots] for label in np.unique(labels)])


def knn(folds: list[tuple[Fold, Fold]], ks: Sequence[int]) -> Iterator[Result]:
    for k in ks:
        runs = []
        for reference, scored in folds:
            if k > len(reference.labels):
                raise UserError(f"--k {k}: the {reference.name} split has only {len(reference.labels)} photos")
            votes = KNeighborsClassifier(k).fit(reference.vectors, reference.labels).predict_proba(scored.vectors)
            means, classes = prototypes_of(reference.vectors, reference.labels)
            votes = np.where(votes > 0, votes, (scored.vectors @ means.T).numpy() - 2)  # prototypes fill the top five
            runs.append((scored, classes[np.argsort(-votes, axis=1, kind="stable")[:, :5]]))
        yield Result(f"{k}-NN", runs)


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
