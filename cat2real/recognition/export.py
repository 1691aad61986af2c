"""An index for other systems: the encoder as one ONNX file, and the catalog's vectors with a table of their rows."""

import json
import logging
import warnings
from pathlib import Path

import numpy as np
import torch

from cat2real.data.pictures import box_cells
from cat2real.data.tables.columns import BOX
from cat2real.data.writing import whole_file, write_table
from cat2real.errors import UserError, import_extra
from cat2real.model.backbones import licence_of
from cat2real.model.encoder import Encoder
from cat2real.recognition.recognizer import Recognizer

KINDS = ("packshot", "prototype", "reviewed", "labelled")


class ForCrops(torch.nn.Module):
    """With single crops in the index, each vector ends with a 1, which takes up the constant in their scores."""

    def __init__(self, encoder: Encoder, finish: torch.nn.Module, with_one: bool) -> None:
        super().__init__()
        self.encoder, self.finish, self.with_one = encoder, finish, with_one

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        vectors = self.finish(self.encoder(pixels), False)
        return torch.nn.functional.pad(vectors, (0, 1), value=1.0) if self.with_one else vectors


def export(recognizer: Recognizer, out: Path) -> None:
    """A crop's score with a row is the dot product of the model's output and that row of vectors.npy."""
    gallery, encoder = recognizer.gallery, recognizer.model.encoder
    vectors, start = gallery.vectors.numpy(), gallery.singles_from
    if has_singles := start < len(vectors):
        vectors = np.pad(vectors, ((0, 0), (0, 1)))
        vectors[start:] *= gallery.strictness
        vectors[start:, -1] = 1 - gallery.strictness
    about = {
        "size": encoder.size,
        "trim": encoder.backbone.preprocessing["trim"],
        "rule": recognizer.promise and recognizer.promise.rule,
        **licence_of(encoder.backbone),
    }
    model = to_onnx(ForCrops(encoder, gallery.finish, has_singles), encoder.size, about)
    header = ["row", "product_id", "name", "kind", "image", *BOX]
    with (  # none takes its place until all three are written
        whole_file(out / "model.onnx") as model_file,
        whole_file(out / "vectors.npy") as vectors_file,
        write_table(out / "images.csv", header) as write,
    ):
        model_file.write_bytes(model)
        with vectors_file.open("wb") as file:
            np.save(file, vectors)
        for row, entry in enumerate(gallery.entries):
            picture = entry.picture(gallery.root)
            write([row, entry.product, entry.name, KINDS[entry.kind], picture.path, *box_cells(picture.box)])


def to_onnx(network: torch.nn.Module, size: int, about: dict[str, object]) -> bytes:
    """`pixels` is uint8 [images, size, size, 3]."""
    onnx = import_extra("onnx", "export")
    import_extra("onnxscript", "export")
    if sum(weights.nbytes for weights in network.state_dict().values()) > 2_000_000_000:
        raise UserError("this model is over the 2 GB that one ONNX file can hold")
    for library in ("torch.onnx", "onnx_ir"):
        logging.getLogger(library).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            network.eval(),
            (torch.zeros(2, size, size, 3, dtype=torch.uint8),),
            input_names=["pixels"],
            output_names=["vectors"],
            dynamic_shapes=({0: "images"},),
            verbose=False,
        )
    assert program
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    model = program.model_proto
    model.producer_name = "cat2real export"
    onnx.helper.set_model_props(model, {name: json.dumps(value) for name, value in about.items()})
    return model.SerializeToString()
