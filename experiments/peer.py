"""pytorch-metric-learning on the backbone, cached activations and training time of `--preset best`.

Each loss trains SigLIP's pooling head for --seconds. Validation picks the loss and the moment; that
one model is then scored on the test split. Needs `pip install ".[peers]"`.

    python -m experiments.peer --data data/grocery --out runs/peer --seconds 190
"""

import time

import numpy as np
import torch

import evaluate
from cli import import_extra, note, run_command
from common import View
from outputs import save_result
from runs import Run
from settings import PRESETS, stage_parser
from training import State, snapshot, validate


def main() -> None:
    parser = stage_parser(1, __doc__)
    parser.add_argument(
        "--seconds", type=float, required=True, help="of processor time in training steps, for each loss"
    )
    parser.set_defaults(backbone=PRESETS["best"]["backbone"], train_blocks=0)
    args = parser.parse_args()
    losses, samplers = (import_extra(f"pytorch_metric_learning.{name}", "peers") for name in ("losses", "samplers"))
    run, state = Run(1, args), State()
    pictures, pretrained = run.crops + run.catalog.images, snapshot(run)
    labels = run.catalog.labels(pictures)
    run.embed(pictures, "caching")
    np.random.seed(run.settings.seed)
    for loss in (losses.SupConLoss(temperature=0.05), losses.MultiSimilarityLoss(), losses.TripletMarginLoss(0.2)):
        run.encoder.model.load_state_dict(pretrained, strict=False)
        optimizer = torch.optim.AdamW(run.encoder.trainable().values(), 1e-4, fused=True)
        sampler = samplers.MPerClassSampler(labels[: len(run.crops)], m=2, batch_size=64, length_before_new_iter=64)
        for quarter in range(4):
            end = time.process_time() + args.seconds / 4
            while time.process_time() < end:  # 32 products: two crops and a catalog image of each
                rows = list(sampler)
                rows += [len(run.crops) + np.random.choice(run.catalog.views(p)) for p in np.unique(labels[rows])]
                vectors = torch.cat([run.encoder.upper(h) for h in run.embedder.lower(View(pictures[i]) for i in rows)])
                optimizer.zero_grad()
                loss(vectors, torch.from_numpy(labels[rows])).backward()
                optimizer.step()
            note(f"{type(loss).__name__}, quarter {quarter + 1}: validation top-1 {validate(run, state)}")
    run.encoder.model.load_state_dict(state.best_weights, strict=False)
    save_result(run, [])
    evaluate.main(["--ckpt", str(run.result), "--brief", "--cache-gb", str(args.cache_gb)])


if __name__ == "__main__":
    run_command(main)
