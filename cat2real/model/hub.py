"""Loading with transformers, with its many failures put as the user needs them."""

from pathlib import Path
from typing import Any

import torch
import transformers

from cat2real.errors import UserError


def pretrained(model_class: Any, name: str | None, **options: Any) -> Any:
    """from_pretrained in float32, refusing to fill gaps with random weights."""
    model, report = from_hub(
        model_class.from_pretrained, name, dtype=torch.float32, output_loading_info=True, **options
    )
    if missing := sorted(report["missing_keys"]):
        raise UserError(f"{name or 'the checkpoint'} lacks {len(missing)} weights, such as {missing[0]}")
    return model


def read_config(name: str) -> Any:
    return from_hub(transformers.AutoConfig.from_pretrained, name, trust_remote_code=False)


def from_hub(load: Any, name: str | None, **options: Any) -> Any:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        return load(name, **options)
    except Exception as error:  # the hub client, safetensors and transformers each have their own
        reason = str(error).strip().partition("\n")[0][:200]
        if name is None or Path(name).exists():
            raise UserError(f"{name or 'the checkpoint'} is not a complete model: {reason}") from None
        raise UserError(
            f"cannot load {name} ({reason}). Check the name and the network. If the model is gated, as "
            f"DINOv3 is, accept its licence at https://huggingface.co/{name} and run `hf auth login`. "
            "A local folder with the model's files works too."
        ) from None
