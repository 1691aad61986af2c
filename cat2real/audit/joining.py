"""Joining overlapping photos, so that each pack counts once. The packs themselves are what is matched."""

from collections import Counter
from collections.abc import Sequence
from itertools import combinations, pairwise
from typing import NamedTuple

import numpy as np

from cat2real.audit.photos import Pack, Photo
from cat2real.data.pictures import Box
from cat2real.recognition.decisions import Prediction
from cat2real.shelves.layout import areas

ALIKE = 0.45  # the cosine, about the two photos' mean, above which two crops may be of one pack
GUESSES, FOLLOWED = 300, 8  # pairs of packs that are tried as the same one; and of those, how many are refined
FEWEST, AGREEING = 4, 0.65  # packs that two photos must share; and the share of those in the overlap that must match
EDGE = 0.008  # of a photo's side: a box that comes this near to its edge is cut off


class Overlap(NamedTuple):
    score: float
    homography: np.ndarray  # from the second photo to the first
    rows: int  # what to add to the second photo's rows


class Sighting(NamedTuple):
    """A pack or a gap, in the photo that shows it best."""

    photo: Photo
    pack: Pack
    frame: np.ndarray  # its box in the frame of its view
    row: int  # of its view
    copies: Sequence[tuple[Photo, Box]] = ()  # where each photo shows it

    @property
    def prediction(self) -> Prediction:
        assert self.pack.prediction
        return self.pack.prediction

    @property
    def is_cut(self) -> bool:
        corners = np.array(self.pack.box) / (self.photo.survey.size * 2)
        is_close_up = len(self.photo.packs) == 1
        return not is_close_up and bool(corners.min() < EDGE or corners.max() > 1 - EDGE)


class View(NamedTuple):
    """Photos that overlap, as if they were one."""

    photos: list[tuple[Photo, np.ndarray]]  # each with its homography into the frame
    packs: list[Sighting]
    gaps: list[Sighting]

    def located(self, box: np.ndarray, step: float) -> tuple[Photo, Box] | None:
        """The photo that shows most of this part of the frame, and where; if each `step` of it is in some photo."""
        edges = np.linspace(box[0], box[2], 1 + max(1, round((box[2] - box[0]) / step)))
        parts = np.array([box, *([left, box[1], right, box[3]] for left, right in pairwise(edges))])
        there = np.array([mapped(parts, np.linalg.inv(homography)) for _, homography in self.photos])
        inside = there.clip(0, np.array([photo.survey.size * 2 for photo, _ in self.photos])[:, None])
        shown = areas(inside) / areas(there)
        best = int(shown[:, 0].argmax())
        return (self.photos[best][0], tuple(inside[best, 0])) if shown[:, 1:].max(axis=0).min() > 0.6 else None


def join(photos: Sequence[Photo]) -> list[View]:
    """Each photo is tied to its view by its best overlap."""
    overlaps = {
        (i, j): found for i, j in combinations(range(len(photos)), 2) if (found := overlap(photos[i], photos[j]))
    }
    overlaps |= {(j, i): Overlap(o.score, np.linalg.inv(o.homography), -o.rows) for (i, j), o in overlaps.items()}
    views, left = [], list(range(len(photos)))
    while left:
        placed = {left[0]: (np.eye(3), 0)}
        while ties := [(i, j) for i, j in overlaps if i in placed and j not in placed]:
            i, j = max(ties, key=lambda tie: overlaps[tie].score)
            placed[j] = placed[i][0] @ overlaps[i, j].homography, placed[i][1] + overlaps[i, j].rows
        left = [i for i in left if i not in placed]
        views.append(view_of([(photos[i], *place) for i, place in placed.items()]))
    return views


def view_of(placed: list[tuple[Photo, np.ndarray, int]]) -> View:
    highest, packs, gaps = min(rows for *_, rows in placed), list[Sighting](), list[Sighting]()
    for photo, homography, rows in placed:
        for own, into in ((photo.packs, packs), (photo.gaps, gaps)):
            frames = mapped(boxes_of(own), homography)
            into += [Sighting(photo, p, frame, p.row + rows - highest) for p, frame in zip(own, frames, strict=True)]
    packs = [best_of(group) for group in one_for_each(packs)]
    frames = np.reshape([pack.frame for pack in packs], (-1, 4))
    gaps = [gap for gap, *_ in one_for_each(gaps) if shared(gap.frame[None], frames).sum() < 0.6 * areas(gap.frame)]
    return View([(photo, homography) for photo, homography, _ in placed], packs, gaps)


def one_for_each(sightings: list[Sighting]) -> list[list[Sighting]]:
    """Those of different photos that lie in one place. A whole one that is near its photo's middle comes first."""

    def off_centre(sighting: Sighting) -> tuple[bool, float]:
        corners = np.array(sighting.pack.box) / (sighting.photo.survey.size * 2)
        return sighting.is_cut, float(np.abs(corners - 0.5).max())

    groups, frames = list[list[Sighting]](), np.empty((0, 4))
    for sighting in sorted(sightings, key=off_centre):
        inside = shared(sighting.frame[None], frames)[0] / np.minimum(areas(sighting.frame), areas(frames))
        inside *= np.array([group[0].photo is not sighting.photo for group in groups])
        if inside.max(initial=0) > 0.5:
            groups[inside.argmax()].append(sighting)
        else:
            groups.append([sighting])
            frames = np.vstack([frames, sighting.frame])
    return groups


def best_of(group: list[Sighting]) -> Sighting:
    """The photos vote on the product, and the surest of the winners speaks for them."""
    whole = [sighting for sighting in group if sighting.is_cut == group[0].is_cut]
    votes = dict.fromkeys((sighting.prediction.matches[0].product_id for sighting in whole), 0.0)
    for sighting in whole:
        votes[sighting.prediction.matches[0].product_id] += sighting.prediction.chance
    best = max(whole, key=lambda s: (votes[s.prediction.matches[0].product_id], s.prediction.chance))
    row = Counter(sighting.row for sighting in group).most_common(1)[0][0]
    return best._replace(frame=group[0].frame, row=row, copies=[(s.photo, s.pack.box) for s in group])


def overlap(first: Photo, second: Photo) -> Overlap | None:
    """Take two like packs for the same one, and see whether the packs around them then agree too.

    A run of one product fits at several shifts, but only the true one also fits the ends of all the runs.
    """
    if min(len(first.packs), len(second.packs)) < FEWEST:
        return None
    mean = 0.9 * np.vstack([first.vectors, second.vectors]).mean(axis=0)
    ours, theirs = (
        (v - mean) / np.linalg.norm(v - mean, axis=1, keepdims=True) for v in (first.vectors, second.vectors)
    )
    likeness, here, there = ours @ theirs.T, boxes_of(first.packs), boxes_of(second.packs)

    def judged(homography: np.ndarray) -> tuple[float, float, np.ndarray, np.ndarray]:
        """The score, the share that agrees, and the pairs."""
        moved = mapped(there, homography)
        common = shared(here, moved)
        fit = (common / (areas(here)[:, None] + areas(moved) - common)) * (likeness > ALIKE)
        i, j = np.nonzero((fit > 0.4) & (fit == fit.max(axis=0)) & (fit == fit.max(axis=1, keepdims=True)))
        inside = count_inside(moved, first), count_inside(mapped(here, np.linalg.inv(homography)), second)
        expected = max(len(i), min(inside), 1)
        return float(likeness[i, j].sum() - ALIKE * (expected - len(i))), len(i) / expected, i, j

    surest = np.unravel_index(np.argsort(-likeness, axis=None)[:GUESSES], likeness.shape)
    guesses = [scaling(there[j], here[i]) for i, j in zip(*surest, strict=True) if likeness[i, j] > ALIKE]
    starts = {frozenset(zip(*judged(guess)[2:], strict=True)): guess for guess in guesses}
    found = []
    for start in sorted(starts, key=lambda pairs: -sum(likeness[pair] for pair in pairs))[:FOLLOWED]:
        homography = starts[start]
        for _ in range(6):
            *_, i, j = judged(homography)
            homography = fitted(there[j], here[i]) if len(i) > 1 else homography
        score, agreeing, i, j = judged(homography)
        if len(i) >= FEWEST and agreeing >= AGREEING and are_varied(ours[i], likeness[i, j]):
            rows = Counter(first.packs[a].row - second.packs[b].row for a, b in zip(i, j, strict=True))
            found.append(Overlap(score, homography, rows.most_common(1)[0][0]))
    return max(found, key=lambda item: item.score, default=None)


def are_varied(vectors: np.ndarray, likeness: np.ndarray) -> bool:
    """A run of one product may go on in the next photo. It is an overlap only if each pack is most like its pair."""
    among = vectors @ vectors.T
    return bool(among.min() < ALIKE or np.median(1 - likeness) + 0.01 < 0.5 * np.median(1 - among))


def boxes_of(packs: Sequence[Pack]) -> np.ndarray:
    return np.reshape([pack.box for pack in packs], (-1, 4)).astype(float)


def shared(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """[first, second]: the area that two boxes have in common."""
    sides = np.minimum(first[:, None, 2:], second[:, 2:]) - np.maximum(first[:, None, :2], second[:, :2])
    return sides.clip(min=0).prod(axis=-1)


def count_inside(boxes: np.ndarray, photo: Photo) -> int:
    return int(np.sum(areas(boxes.clip(0, photo.survey.size * 2)) > 0.9 * areas(boxes)))


def middles(boxes: np.ndarray) -> np.ndarray:
    """[boxes * 4, 3]: the middle of each side, in homogeneous coordinates. Unlike a corner, it lies on the pack."""
    points = boxes[:, None, :2] + [[0, 0.5], [0.5, 0], [1, 0.5], [0.5, 1]] * (boxes[:, None, 2:] - boxes[:, None, :2])
    return np.pad(points.reshape(-1, 2), ((0, 0), (0, 1)), constant_values=1)


def mapped(boxes: np.ndarray, homography: np.ndarray) -> np.ndarray:
    points = middles(boxes) @ homography.T
    points = (points[:, :2] / points[:, 2:].clip(min=1e-3)).reshape(-1, 4, 2)
    return np.hstack([points.min(axis=1), points.max(axis=1)])


def scaling(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """The homography that lays one box over another."""
    scale = (target[3] - target[1]) / (source[3] - source[1])
    x, y = (target[:2] + target[2:] - scale * (source[:2] + source[2:])) / 2
    return np.array([[scale, 0, x], [0, scale, y], [0, 0, 1]])


def fitted(sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """By least squares. Perspective is held back, since a narrow overlap says little about it."""
    unit = np.diag([1 / np.abs(sources).max()] * 2 + [1])
    source, target = middles(sources) @ unit, middles(targets) @ unit
    across = np.hstack([source, 0 * source, -target[:, :1] * source[:, :2]])
    down = np.hstack([0 * source, source, -target[:, 1:2] * source[:, :2]])
    terms = np.linalg.lstsq(np.vstack([across, down, 0.03 * np.eye(8)[6:]]), [*target[:, 0], *target[:, 1], 0, 0])[0]
    return np.linalg.inv(unit) @ np.append(terms, 1).reshape(3, 3) @ unit
