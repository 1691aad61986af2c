"""The Cat2Real method, whole and in the paper's order. The stage files add who is sampled against whom.

It imports nothing else of this project, so it can be copied anywhere: see examples/by_hand.py.
What you edit here is what the stage scripts run. If an edit cannot run, they stop at once and say why.
Vectors are of unit length, so a dot product is the cosine similarity.
"""

import csv
import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from numpy.random import Generator
from PIL import Image, ImageEnhance, ImageFilter, ImageOps
from torch import Tensor, nn
from torchvision.transforms import v2


@dataclass(frozen=True)
class Recipe:
    """Each setting is also a flag of the stage scripts. docs/method.md has the paper's values."""

    train_blocks: int | None = None  # None is the upper half
    epochs: int = 2
    batch: int = 32  # triplets in a mini-batch
    accumulate: int = 1  # mini-batches in an update
    base_rate: float = 4e-4  # Eq. 4
    layer_decay: float = 0.75  # Eq. 4's r
    warmup: float = 0.1  # share of the updates
    weight_decay: float = 0.05
    clip: float = 1.0  # the largest gradient norm
    margin: float = 0.2  # Eq. 2's α
    neighbors: int | None = None  # Eq. 3's N; None follows the catalog's size
    threshold: float | None = None  # the filter's T; None follows drop_share
    drop_share: float = 0.05
    catalog_share: float = 0.2  # of the queries, the share that are catalog images
    augment: float = 0.5  # the chance that a positive or negative is augmented
    augment_crops: float = 0.5
    copies: int = 0  # augmentations that an image can get; 0 is without limit
    negative_products: str = "similar"  # Table 3's ablations: or "category", or "random"
    negatives: int = 1
    views: str = "dynamic"  # or "fixed", or "primary"
    seed: int = 0

    @property
    def effective_batch(self) -> int:
        """Eq. 4's s: the triplets in one update."""
        return self.batch * self.accumulate


# --preset changes these settings. Those that Recipe lacks are in cat2real/training/settings.py.
PRESETS: dict[str, dict[str, Any]] = {
    "paper": dict(
        backbone="facebook/dinov3-vitl16-pretrain-lvd1689m",
        size=384,
        batch=16,
        accumulate=8,
        base_rate=1e-5,
        neighbors=50,
        threshold=0.85,
        augment=1.0,
        correction="off",
    ),
    # The same stages, sampling and loop, but for these differences. docs/beyond.md explains each.
    "best": dict(
        backbone="google/siglip2-base-patch16-224",
        train_blocks=0,  # only the heads train, so the frozen network sees each image once
        head="attention+words",  # NetVLAD heads beside SigLIP's own: cat2real/model/netvlad.py
        loss="softmax",  # in the place of Eq. 2: cat2real/training/losses.py
        batch=64,
        base_rate=1.2e-3,
        augment=0.0,
        augment_crops=0.0,
        catalog_queries="scenes",  # in the place of `augment`: cat2real/data/images/scenes.py
        copies=4,
        least_queries=1024,
        rivals=1000,  # hard negatives among the products with no crops: cat2real/training/mining.py
        most_images=10_000,
        crowding=0.5,  # against hubness: cat2real/model/correction.py
        pull=0.3,  # of trained packshots towards their crops, in the same file
        shelf_context="on",  # cat2real/model/context.py
    ),
}
PRESETS["fast"] = PRESETS["best"] | dict(patches=48)  # token pruning: cat2real/model/pruning.py


class CannotTrain(ValueError):
    """The data and the recipe do not go together."""


# ---- The dataset: catalog images, and crops from shelf photos ----


class Picture(NamedTuple):
    path: str
    product: str
    digest: int  # of the file's bytes, so that one image under two products is noticed


class Dataset:
    """Products are numbered from 0. A product's images lie side by side, its primary image first."""

    def __init__(
        self, images: Sequence[Any], crops: Sequence[Any], categories: dict[str, str], stand_ins: Any = None
    ) -> None:
        self.ids = list(dict.fromkeys(image.product for image in images))
        self.number = {product: i for i, product in enumerate(self.ids)}
        self.categories = [categories.get(product) for product in self.ids]
        self.images = sorted(images, key=lambda image: self.number[image.product])
        self.owner = np.array([self.number[image.product] for image in self.images])  # image -> product
        self.counts = np.bincount(self.owner)  # product -> how many images it has
        self.primary = self.counts.cumsum() - self.counts  # product -> image
        self.crops = list(crops)
        self.queries = self.crops + [self.images[i] for i in self.primary]  # packshots can stand in for crops
        self.labels = np.array([self.number[query.product] for query in self.queries])  # query -> product
        self.stand_ins = np.arange(len(self.ids)) if stand_ins is None else stand_ins  # the products whose packshots do

    def views(self, product: int) -> range:
        return range(self.primary[product], self.primary[product] + self.counts[product])

    def shows(self, image: int, product: int) -> bool:
        """Whether the product has this image, even if it is listed here under another."""
        return any(self.images[view].digest == self.images[image].digest for view in self.views(product))


def read_dataset(folder: str | Path, split: str) -> Dataset:
    """Plain form, for clean tables of whole images. The scripts use cat2real/data; a test holds it equal."""

    def rows(table: str) -> list[dict[str, str]]:
        with open(Path(folder, table), encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file))

    def picture(row: dict[str, str]) -> Picture:
        path = Path(folder, row["image"])
        return Picture(str(path), row["product_id"], zlib.crc32(path.read_bytes()))

    catalog = rows("catalog.csv")
    crops = [picture(row) for row in rows("queries.csv") if row["split"] == split]
    categories = {row["product_id"]: row.get("category", "") for row in catalog}
    return Dataset([picture(row) for row in catalog], crops, categories)


def epoch_queries(data: Dataset, kept: np.ndarray, share: float, rng: Generator) -> np.ndarray:
    """An epoch's queries, shuffled: each crop that is `kept`, and a `share` of primary images."""
    crops, products = np.flatnonzero(kept), data.stand_ins
    if not len(crops) and not share:
        raise CannotTrain("there are no training crops, so --catalog-share must be above 0")
    wanted = round(len(crops) * share / (1 - share)) if len(crops) else max(len(products), 1024)
    without_crops = np.setdiff1d(products, data.labels[crops]) if share else crops[:0]
    others = np.resize(rng.permutation(products), max(0, wanted - len(without_crops)))
    primaries = len(data.crops) + np.concatenate([without_crops, others])
    return rng.permutation(np.concatenate([crops, primaries]))


# ---- Augmentation ----


class Draw(NamedTuple):
    """What a stage samples: places in the dataset's queries, and in its images."""

    queries: np.ndarray
    positives: np.ndarray
    negatives: np.ndarray  # [queries, negatives for each]


class Input(NamedTuple):
    """What the encoder is given: a picture, and the seed of its augmentation or 0 for none."""

    picture: Picture
    seed: int = 0
    stand_in: bool = False  # a catalog image in the place of a crop


class Triplet(NamedTuple):
    query: Input
    positive: Input
    negatives: tuple[Input, ...]  # the paper has one


def make_triplets(data: Dataset, draw: Draw, recipe: Recipe, stage: int, step: int) -> list[Triplet]:
    """Decide the augmentations. A picture gets one for the whole update, so it is encoded once."""

    def seed(chance: float, *key: int) -> int:
        rng = np.random.default_rng([recipe.seed, stage, step, *key])
        return 1 + int(rng.integers(recipe.copies or 2**62)) if rng.random() < chance else 0

    def query(i: int) -> Input:
        stand_in = bool(i >= len(data.crops))
        return Input(data.queries[i], seed(1 if stand_in else recipe.augment_crops, i, 1), stand_in)

    def image(i: int) -> Input:
        return Input(data.images[i], seed(recipe.augment, i, 2))

    return [Triplet(query(q), image(p), tuple(map(image, n))) for q, p, n in zip(*draw, strict=True)]


def augment(image: Image.Image, rng: Generator) -> Image.Image:
    """Crop, blur, contrast, light and rotation. No mirror or hue: print and colour tell variants apart."""
    width, height = image.size
    left, top, right, bottom = (rng.uniform(0, 0.15, 4) * [width, height, width, height]).astype(int)
    image = image.crop((left, top, width - right, height - bottom))
    image = image.filter(ImageFilter.GaussianBlur(rng.random() ** 2 * max(width, height) / 80))
    image = ImageEnhance.Contrast(image).enhance(rng.uniform(0.65, 1.2))
    image = ImageEnhance.Brightness(image).enhance(rng.uniform(0.65, 1.15))
    return image.rotate(rng.uniform(-12, 12), Image.Resampling.BILINEAR, expand=True, fillcolor="white")


def augmented(image: Image.Image, item: Input, how: Callable[..., Image.Image] | None = None) -> Image.Image:
    """The same input always gets the same augmentation."""
    if not item.seed:
        return image
    return (how or augment)(image, np.random.default_rng([item.seed, abs(item.picture.digest)]))


def render(item: Input, size: int) -> Image.Image:
    """Plain form. The scripts use cat2real/data/images, which also trims margins and turns photos upright."""
    image = ImageOps.contain(Image.open(item.picture.path).convert("RGB"), (size, size))
    return ImageOps.pad(augmented(image, item), (size, size), color="white")


# ---- The encoder, with its lower half frozen ----


class Encoder(nn.Module):
    """Plain form, for DINO and SigLIP. The scripts use cat2real/model, which caches; a test holds it equal."""

    def __init__(self, name: str, size: int) -> None:
        super().__init__()
        model = transformers.AutoModel.from_pretrained(name)
        self.model, self.size = getattr(model, "vision_model", model), size
        self.blocks = list(next(part for part in self.model.modules() if isinstance(part, nn.ModuleList)))
        self.head = [part for label, part in self.model.named_children() if label.endswith(("norm", "head"))]
        processor = transformers.AutoImageProcessor.from_pretrained(name)
        self.to_numbers = v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])
        self.standardise = v2.Normalize(processor.image_mean, processor.image_std)
        self.eval()  # for good: an image must always give the same vector

    def forward(self, inputs: Sequence[Input]) -> Tensor:
        pixels = torch.stack([self.to_numbers(render(item, self.size)) for item in inputs]).to(self.model.device)
        output = self.model(self.standardise(pixels), interpolate_pos_encoding=True)
        return nn.functional.normalize(output.pooler_output)

    @torch.no_grad()
    def embed(self, pictures: Sequence[Picture]) -> Tensor:
        """The vectors of unaugmented pictures, with no gradient."""
        inputs = [Input(picture) for picture in pictures]
        return torch.cat([self(inputs[start : start + 32]).cpu() for start in range(0, len(inputs), 32)])


Embed = Callable[[Sequence[Any]], Tensor]  # from pictures to their vectors


def freeze_lower_half(encoder: Encoder, train_blocks: int | None = None) -> None:
    """Only the upper blocks and the head train. The head is the final norm and any pooling after it."""
    depth = len(encoder.blocks)
    frozen = depth // 2 if train_blocks is None else depth - train_blocks
    if frozen < 0:
        raise CannotTrain(f"--train-blocks {train_blocks}: this backbone has {depth} blocks")
    encoder.requires_grad_(False)
    for part in encoder.blocks[frozen:] + encoder.head:
        part.requires_grad_(True)


# ---- Eq. 1: the product that owns the nearest catalog image ----


class Ranking(NamedTuple):
    """Each is [queries, top], best first."""

    products: np.ndarray
    scores: np.ndarray
    images: np.ndarray  # the product's image that gave the score


def rank_products(queries: Tensor, images: Tensor, owner: np.ndarray, top: int = 5) -> Ranking:
    """The `top` distinct products for each query, each scored by its best image.

    evaluate.py runs this plain form. So does validation, once it is edited; until then it runs the
    faster one in cat2real/model/search.py, which a test holds equal. recognize.py always runs that.
    """
    top, owners = min(top, len(np.unique(owner))), torch.from_numpy(owner)
    scores = torch.empty(len(queries), top)
    nearest = torch.empty(len(queries), top, dtype=torch.long)
    for rows in torch.arange(len(queries)).split(128):
        similarity = queries[rows] @ images.T
        for rank in range(top):
            scores[rows, rank], nearest[rows, rank] = similarity.max(dim=1)
            similarity.masked_fill_(owners == owners[nearest[rows, rank], None], -math.inf)  # that product is placed
    return Ranking(owner[nearest.numpy()], scores.numpy(), nearest.numpy())


# ---- Eq. 2: the loss ----


def squared_distance(a: Tensor, b: Tensor) -> Tensor:
    return (a - b).square().sum(dim=-1)


def triplet_loss(query: Tensor, positive: Tensor, negative: Tensor, margin: float) -> Tensor:
    """Eq. 2: max(0, |q - p|² - |q - n|² + α)."""
    return (squared_distance(query, positive) - squared_distance(query, negative) + margin).relu()


def number_inputs(triplets: Sequence[Triplet]) -> dict[Input, int]:
    """A row for each distinct input. A packshot is often in several triplets."""
    inputs = dict.fromkeys(item for t in triplets for item in (t.query, t.positive, *t.negatives))
    return {item: row for row, item in enumerate(inputs)}


def triplet_losses(triplets: Sequence[Triplet], row: dict[Input, int], vectors: Tensor, recipe: Recipe) -> Tensor:
    """Each triplet's loss, given a vector for each row. Several negatives are averaged."""
    query = vectors[torch.tensor([[row[t.query]] for t in triplets])]
    positive = vectors[torch.tensor([[row[t.positive]] for t in triplets])]
    negatives = vectors[torch.tensor([[row[n] for n in t.negatives] for t in triplets])]
    return triplet_loss(query, positive, negatives, recipe.margin).mean(dim=1)


# ---- Eq. 3: the negative product ----

NegativeRule = Callable[[Dataset, np.ndarray, Generator], np.ndarray]  # another product for each of some products


def rank_probabilities(n: int) -> np.ndarray:
    """Eq. 3: rank i of N is drawn with probability (N - i + 1) / (1 + ... + N)."""
    return np.arange(n, 0, -1) / (n * (n + 1) / 2)


def similar_product(neighbors: np.ndarray, data: Dataset, products: np.ndarray, rng: Generator) -> np.ndarray:
    """For each product, one of its neighbours in PS, drawn by Eq. 3."""
    n = neighbors.shape[1]
    return neighbors[products, rng.choice(n, size=len(products), p=rank_probabilities(n))]


def any_product(data: Dataset, products: np.ndarray, rng: Generator) -> np.ndarray:
    """For each product, another one from the whole catalog."""
    return (products + rng.integers(1, len(data.ids), len(products))) % len(data.ids)


def same_category(data: Dataset, products: np.ndarray, rng: Generator) -> np.ndarray:
    """For each product, another one of its category; any other if it has none or is alone in it."""
    members = defaultdict(list)
    for product, category in enumerate(data.categories):
        members[category].append(product)
    others = any_product(data, products, rng)
    for i, product in enumerate(products):
        peers, chance = members[data.categories[product]], rng.random()
        if data.categories[product] and len(peers) > 1:
            peer = peers[int(chance * (len(peers) - 1))]
            others[i] = peers[-1] if peer == product else peer
    return others


def negative_rule(recipe: Recipe, usual: NegativeRule) -> NegativeRule:
    """The stage's own rule, unless one of Table 3's ablations takes its place."""
    rules: dict[str, NegativeRule] = {"similar": usual, "category": same_category, "random": any_product}
    if recipe.negative_products not in rules:
        raise CannotTrain(f"--negative-products {recipe.negative_products}: choose from {', '.join(rules)}")
    return rules[recipe.negative_products]


def draw_negatives(
    rule: NegativeRule, data: Dataset, products: np.ndarray, rng: Generator, count: int = 1
) -> np.ndarray:
    """[products, count] draws by `rule`. One whose packshot is also the query's product's is drawn again."""
    products = products.repeat(count)
    negatives, again = rule(data, products, rng), np.arange(len(products))
    for attempt in range(1000):
        again = again[[data.shows(data.primary[negatives[i]], products[i]) for i in again]]
        if not len(again):
            return negatives.reshape(-1, count)
        negatives[again] = (rule if attempt < 10 else any_product)(data, products[again], rng)
    raise CannotTrain(
        f"the product {data.ids[products[again[0]]]} has the packshots of nearly all others, "
        "so nothing can be its negative: give each product an image of its own"
    )


# ---- Eq. 4: learning rates ----


def learning_rates(
    head: Sequence[nn.Module], blocks: Sequence[nn.Module], base: float, batch: int, decay: float
) -> dict[nn.Parameter, float]:
    """Eq. 4: block i from the top trains at base * (s / 256) * r^(i - 1); the head at the top rate."""
    top = base * batch / 256
    rates = {p: top for part in head for p in part.parameters()}
    for i, block in enumerate(reversed(blocks), 1):
        rates |= {p: top * decay ** (i - 1) for p in block.parameters()}
    return {p: rate for p, rate in rates.items() if p.requires_grad}


def warmup_cosine(step: int, steps: int, warmup: float) -> float:
    """The factor on every rate at `step`, counted from 0: linearly up to 1, then half a cosine."""
    rising = round(warmup * steps)
    if step < rising:
        return (step + 1) / rising
    return (1 + math.cos(math.pi * (step - rising) / max(1, steps - rising))) / 2


def make_optimizer(encoder: Any, recipe: Recipe) -> torch.optim.Optimizer:
    rates = learning_rates(encoder.head, encoder.blocks, recipe.base_rate, recipe.effective_batch, recipe.layer_decay)
    groups = [
        {"params": [p], "lr": rates[p], "weight_decay": recipe.weight_decay if p.ndim == 2 else 0.0}
        for p in encoder.parameters()
        if p.requires_grad
    ]
    return torch.optim.AdamW(groups, fused=True)


# ---- PS and IS, which one stage leaves for the next, and the filter ----


class Similarities(NamedTuple):
    neighbors: np.ndarray  # PS: [products, N] other products, the nearest first
    neighbor_scores: np.ndarray
    scores: np.ndarray  # IS: [crops, views], from the primary image on


def neighbor_count(products: int, wanted: int | None) -> int:
    """N. The paper's 50 would be nearly random in a small catalog, so ours shrinks with it."""
    return min(wanted or min(50, max(3, products // 10)), products - 1)


def product_similarity(primaries: Tensor, n: int) -> tuple[np.ndarray, np.ndarray]:
    """PS: each product's N nearest other products by primary image, and their scores."""
    scores = torch.empty(len(primaries), n)
    neighbors = torch.empty(len(primaries), n, dtype=torch.long)
    for products in torch.arange(len(primaries)).split(512):
        similarity = primaries[products] @ primaries.T
        similarity[range(len(products)), products] = -math.inf  # a product is not its own neighbour
        scores[products], neighbors[products] = (column.cpu() for column in similarity.topk(n))
    return neighbors.numpy(), scores.numpy()


def image_similarity(crops: Tensor, labels: np.ndarray, images: Tensor, data: Dataset) -> np.ndarray:
    """IS: each crop's score with each image of its own product, padded with -inf."""
    scores = np.full((len(crops), data.counts[labels].max(initial=1)), -np.inf, np.float32)
    for i, product in enumerate(labels):
        views = data.views(product)
        scores[i, : len(views)] = images[views.start : views.stop] @ crops[i]
    return scores


def similarities(data: Dataset, embed: Embed, recipe: Recipe, device: Any = "cpu") -> Similarities:
    """PS and IS under the current weights."""
    images = embed(data.images)
    crops = embed(data.crops) if data.crops else images[:0]
    ps = product_similarity(images[data.primary].to(device), neighbor_count(len(data.ids), recipe.neighbors))
    return Similarities(*ps, image_similarity(crops, data.labels[: len(crops)], images, data))


def best_view(similar: Similarities, queries: np.ndarray) -> np.ndarray:
    """Each query's best image by IS, counted from the primary. A packshot that stands in is that primary: 0."""
    views, is_crop = np.zeros_like(queries), queries < len(similar.scores)
    views[is_crop] = similar.scores.argmax(axis=1)[queries[is_crop]]
    return views


def passes_filter(best: np.ndarray, threshold: float | None, drop_share: float) -> np.ndarray:
    """Which crops have a best IS of at least T. By default T is a quantile of the scores."""
    if threshold is None:
        threshold = np.sort(best)[int(drop_share * len(best))] if len(best) else 0
    kept = best >= threshold
    if kept.sum() < len(best) / 2:
        spread = ", ".join(f"{share}%: {np.percentile(best, share):.2f}" for share in (0, 5, 25, 50, 75, 95, 100))
        raise CannotTrain(
            f"--threshold {threshold} would drop {(~kept).sum()} of {len(best)} queries. Percentiles "
            f"of their best scores: {spread}. Give a lower one, or --threshold auto"
        )
    return kept


# ---- The training loop, which is the same for all three stages ----


class Update(NamedTuple):
    step: int  # updates made so far
    steps: int
    ends_epoch: bool
    loss: float
    gradient_norm: float


def plain_backward(triplets: Sequence[Triplet], encode: Any, losses: Any, recipe: Recipe) -> float:
    """Add the gradient of the summed loss to the weights' `grad`, one mini-batch at a time.

    Plain form. While it is unedited and most triplets meet the margin, the scripts take the same
    gradient faster with cat2real/training/step.py, which a test holds equal.
    """
    total = 0.0
    for start in range(0, len(triplets), recipe.batch):
        mini_batch = triplets[start : start + recipe.batch]
        row = number_inputs(mini_batch)
        loss = losses(mini_batch, row, encode(list(row)), recipe).sum()
        loss.backward()
        total += loss.item()
    return total


def train(
    encoder: nn.Module,
    data: Dataset,
    recipe: Recipe,
    stage: int,
    sample: Callable[[Generator], Draw],  # the stage's rule
    choose: Callable[[Draw], Draw] | None = None,  # stage 3's choice of views
    *,  # The scripts pass in the rest, to cache, to use several processes and to resume.
    encode: Callable[[Sequence[Input]], Tensor] | None = None,
    losses: Callable[..., Tensor] = triplet_losses,
    backward: Callable[..., float] = plain_backward,
    optimizer: torch.optim.Optimizer | None = None,
    foresee: Callable[[list[Triplet]], None] | None = None,  # is shown each update one update early
    done: int = 0,
) -> Iterator[Update]:
    """Train, and yield after each update."""
    size, weights = recipe.effective_batch, [p for p in encoder.parameters() if p.requires_grad]
    gradients = [torch.zeros_like(p) for p in weights]  # an update with no active triplet is still an update
    for p, gradient in zip(weights, gradients, strict=True):
        p.grad = gradient
    per_epoch = math.ceil(len(sample(np.random.default_rng(0)).queries) / size)
    steps = per_epoch * recipe.epochs
    optimizer = optimizer or make_optimizer(encoder, recipe)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda i: warmup_cosine(done + i, steps, recipe.warmup))

    @lru_cache(maxsize=2)
    def draw(epoch: int) -> Draw:
        return sample(np.random.default_rng([recipe.seed, stage, epoch]))  # new triplets for each epoch

    def batch(step: int) -> Draw:
        epoch, place = divmod(step, per_epoch)
        return Draw(*(column[place * size : (place + 1) * size] for column in draw(epoch)))

    for step in range(done, steps):
        if foresee and step + 1 < steps:
            foresee(make_triplets(data, batch(step + 1), recipe, stage, step + 1))
        triplets = make_triplets(data, choose(batch(step)) if choose else batch(step), recipe, stage, step)

        loss = backward(triplets, encode or encoder, losses, recipe)  # forward, Eq. 2, backward
        for gradient in gradients:
            gradient /= size  # from the sum to the mean
        norm = nn.utils.clip_grad_norm_(weights, recipe.clip)
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        schedule.step()
        yield Update(step + 1, steps, (step + 1) % per_epoch == 0, loss / len(triplets), float(norm))
