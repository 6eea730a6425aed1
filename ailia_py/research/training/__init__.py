"""Fine-tuning on chats: their labels, and an adapter trained by transformers and PEFT."""

from .labels import Example, label_chats
from .run import TrainingResult, train
from .settings import Training

__all__ = ["Example", "Training", "TrainingResult", "label_chats", "train"]
