"""Where the network runs."""

import os
import shutil
import subprocess

import numpy as np
import torch
from torch import Tensor

from cat2real.errors import UserError


def choose_device(name: str | None = None) -> torch.device:
    """The named device, or else a GPU if there is one. A GPU that cannot be used is never passed over in silence."""
    if not name:
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
        if name == "cpu" and has_nvidia_gpu():
            raise UserError(
                f"this machine has an NVIDIA GPU that torch {torch.__version__} cannot use: install a build of torch "
                "that suits its driver, or pass --device cpu"
            )
    if name == "cuda":
        name = f"cuda:{os.environ.get('LOCAL_RANK', '0')}"  # under torchrun, each process has its own
    try:
        probe = torch.ones(1, device=name) + 1  # a card that torch has no kernels for can still allocate
        probe.cpu()
        return probe.device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).partition("\n")[0][:200]
        raise UserError(f"the device {name} cannot be used ({reason}): choose another with --device") from None


def has_nvidia_gpu() -> bool:
    if "CUDA_VISIBLE_DEVICES" in os.environ or not (program := shutil.which("nvidia-smi")):
        return False
    return subprocess.run([program, "--list-gpus"], capture_output=True, check=False).stdout.startswith(b"GPU ")


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    return f"cpu, {torch.get_num_threads()} threads" if device.type == "cpu" else str(device)


def has_bf16(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def mixed_precision(device: torch.device, arithmetic: str = "bf16") -> torch.autocast:
    """bf16 on GPUs that have it. Never fp16, in which DINOv3 overflows."""
    return torch.autocast(device.type, torch.bfloat16, enabled=arithmetic == "bf16" and has_bf16(device))


def on_device(array: np.ndarray, device: torch.device) -> Tensor:
    """From pinned memory, the copy to a GPU runs beside its work."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
