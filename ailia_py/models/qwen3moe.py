"""The `qwen3moe` architecture: `qwen3` with routed experts in place of each MLP."""

from .config import Config, Hyperparameters
from .llama import read_expert_layers
from .qwen3 import Qwen3

__all__ = ["Qwen3Moe"]


class Qwen3Moe(Qwen3):
    @staticmethod
    def read_config(hparams: Hyperparameters) -> Config:
        return hparams.config(read_expert_layers(hparams))
