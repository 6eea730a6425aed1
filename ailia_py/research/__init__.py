"""Generation, inputs, activations, adapters and saving, for a model that is opened up."""

from .adapters import load_lora, read_lora, save_lora
from .checkpointing import gradient_checkpointing
from .generation import Reply, generate
from .inputs import Inputs, MediaSpan, prepare_inputs
from .lora import LoRALinear, attach_lora, detach_lora, lora_layers
from .recording import Activations, Pass, record
from .saving import merge_lora, save_model
from .scoring import Score, score
from .training import Example, Training, TrainingResult, label_chats, train
from .transformers_view import to_transformers

__all__ = [
    "Activations",
    "Example",
    "Inputs",
    "LoRALinear",
    "MediaSpan",
    "Pass",
    "Reply",
    "Score",
    "Training",
    "TrainingResult",
    "attach_lora",
    "detach_lora",
    "generate",
    "gradient_checkpointing",
    "label_chats",
    "load_lora",
    "lora_layers",
    "merge_lora",
    "prepare_inputs",
    "read_lora",
    "record",
    "save_lora",
    "save_model",
    "score",
    "to_transformers",
    "train",
]
