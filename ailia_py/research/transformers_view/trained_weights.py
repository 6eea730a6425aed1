"""The checkpoint of a model that is trained without PEFT: what changes, and nothing frozen."""

import os
import tempfile
from pathlib import Path

import safetensors.torch
from transformers import PreTrainedModel
from transformers.utils import SAFE_WEIGHTS_NAME

from ailia_py.errors import StateError
from ailia_py.research.adapters import save_lora
from ailia_py.research.lora import attached_adapter

__all__ = ["frozen_keys", "save_trained"]


def frozen_keys(model: PreTrainedModel) -> set[str]:
    """Those of its state that `save_trained` leaves out. A label such as `a=b` is no weight."""
    trained = {name for name, each in model.named_parameters() if each.requires_grad}
    return {name for name in model.state_dict() if name not in trained and "=" not in name}


def save_trained(model: PreTrainedModel, folder: str | os.PathLike[str]) -> None:
    """Adapters from `attach_lora` are also written as `load_lora` reads them."""
    trained = {
        name: each.detach().contiguous()
        for name, each in model.named_parameters()
        if each.requires_grad
    }
    if not trained:
        raise StateError(
            "save_pretrained writes only weights that are being trained, and none is; "
            'write the whole model with ailia_py.save_model(model.decoder, "model.gguf")'
        )
    Path(folder).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".partial-") as partial:
        safetensors.torch.save_file(trained, Path(partial, SAFE_WEIGHTS_NAME), {"format": "pt"})
        Path(partial, SAFE_WEIGHTS_NAME).replace(Path(folder, SAFE_WEIGHTS_NAME))
    if attached_adapter(model.decoder):
        save_lora(model.decoder, folder)
