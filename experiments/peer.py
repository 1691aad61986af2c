"""pytorch-metric-learning on the backbone, cached activations and training time of `--preset best`.

Each loss trains SigLIP's pooling head for --seconds. Validation picks the loss and the moment; that
one model is then scored on the test split. Other flags are stage 1's. Needs `pip install ".[peers]"`.

    python -m experiments.peer --data data/grocery --out runs/peer --seconds 190
"""

import time

import numpy as np
import torch

import common
import evaluate
from cat2real.commands.console import Parser, run_command
from cat2real.errors import import_extra
from cat2real.feedback import note
from cat2real.training.validation import snapshot
from common import PRESETS
from experiments.stages import prepared


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("--seconds", type=float, required=True, help="of processor time in steps, for each loss")
    args, flags = parser.parse_known_args()
    losses, samplers = (import_extra(f"pytorch_metric_learning.{name}", "peers") for name in ("losses", "samplers"))
    data, recipe, trainer, folder = prepared(1, "--backbone", PRESETS["best"]["backbone"], "--train-blocks", 0, *flags)
    encoder, pictures = trainer.encoder, data.crops + data.images
    labels, pretrained = np.concatenate([data.labels[: len(data.crops)], data.owner]), snapshot(encoder)
    trainer.loader.embed(pictures, "caching")
    np.random.seed(recipe.seed)
    for loss in (losses.SupConLoss(temperature=0.05), losses.MultiSimilarityLoss(), losses.TripletMarginLoss(0.2)):
        note(type(loss).__name__)
        encoder.load_state_dict(pretrained, strict=False)
        optimizer = torch.optim.AdamW(encoder.trainable().values(), 1e-4, fused=True)
        sampler = samplers.MPerClassSampler(labels[: len(data.crops)], m=2, batch_size=64, length_before_new_iter=64)
        for quarter in range(1, 5):
            end = time.process_time() + args.seconds / 4
            while time.process_time() < end:  # 32 products: two crops and a catalog image of each
                rows = list(sampler)
                rows += [len(data.crops) + np.random.choice(data.views(p)) for p in np.unique(labels[rows])]
                vectors = trainer.step.loader.encode([common.Input(pictures[i]) for i in rows])
                optimizer.zero_grad()
                loss(vectors, torch.from_numpy(labels[rows])).backward()
                optimizer.step()
            trainer.done = quarter
            trainer.end_epoch()  # validates, and keeps the best weights
    trainer.keep_best_weights()
    folder.write_checkpoint(encoder, trainer.log.entries)
    evaluate.main(["--ckpt", str(folder.output.checkpoint), "--brief"])


if __name__ == "__main__":
    run_command(main)
