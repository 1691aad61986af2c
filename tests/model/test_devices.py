"""A GPU that is full or too old, and the notice that travels with DINOv3."""

import onnx
import pytest
import torch
from kit import call, stage1_flags

from cat2real import UserError
from cat2real.commands.console import run_command
from cat2real.model import backbones
from cat2real.model.checkpoints import load_model
from cat2real.model.devices import choose_device


def failing(message):
    def fail(*_):
        raise RuntimeError(message)

    return fail


def test_a_full_gpu_is_no_damaged_checkpoint(trained, monkeypatch):
    monkeypatch.setattr(backbones.Backbone, "to", failing("CUDA out of memory"))
    with pytest.raises(UserError, match="the GPU has no room"):
        load_model(trained / "enc1.pt")
    with pytest.raises(SystemExit, match="the GPU is out of memory"):
        run_command(failing("CUDA out of memory"))


def test_a_device_that_cannot_run_a_kernel_is_refused(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "__add__", failing("no kernel image is available"))
    with pytest.raises(UserError, match="no kernel image"):
        choose_device("cpu")


def test_what_is_made_from_dinov3_carries_its_notice(models, data, trained, tmp_path):
    call("stage1", *stage1_flags(models["dinov3"], data, tmp_path), "--epochs", 1)
    call("recognize", "index", "--ckpt", tmp_path / "enc1.pt", "--data", data, "--index", tmp_path / "index")
    call("recognize", "export", "--index", tmp_path / "index", "--out", tmp_path / "export")
    stored = {item.key: item.value for item in onnx.load(tmp_path / "export/model.onnx").metadata_props}
    assert "DINOv3 License" in stored["licence"] and "DINOv3 License" in torch.load(tmp_path / "enc1.pt")["licence"]
    assert "licence" not in torch.load(trained / "enc1.pt")


def test_loader_processes_give_what_threads_give(models, data):
    files = [str(path) for path in sorted(data.glob("images/*"))] * 2 + [str(data / "catalog.csv")]
    embedder = load_model(str(models["dinov2"]), 32).embedder(workers=2)
    in_threads, embedder.loads_in_processes = embedder.embed(files), True
    in_processes = embedder.embed(files)
    assert torch.equal(in_processes.vectors, in_threads.vectors) and list(in_processes.errors) == [144]
