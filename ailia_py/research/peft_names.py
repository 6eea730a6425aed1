"""What transformers calls a decoder's layers, and the order in which it has their rows."""

import re

from torch import Tensor

from ailia_loaders.convert.qwen35 import value_head_order
from ailia_py.models import Decoder
from ailia_py.models.rotary import Rotary
from ailia_py.models.state import DeltaNetSizes

from .lora import adaptable_layers

__all__ = ["LayerNames"]

# Before version 5, transformers had a linear layer in each expert, and its own names for Mixtral.
_OLD_EXPERT = re.compile(r"layers\.(\d+)\.mlp\.experts\.(\d+)\.(\w+)")
_OLD_ROLES = {"gate_proj": "gate", "up_proj": "up", "down_proj": "down"}
_OLD_ROLES |= {"w1": "gate", "w3": "up", "w2": "down"}
# Where text-only and multimodal models keep their decoder, before and since transformers 4.52.
_DECODER = re.compile(r"\A(model\.|language_model\.|text_model\.)*")
_VIEW = "decoder."  # under which `to_transformers` has the layers, by our names and in our order
_IN_BLOCK = {
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_qkv": "self_attn.qkv_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "ffn_gate_shexp": "mlp.shared_expert.gate_proj",
    "ffn_up_shexp": "mlp.shared_expert.up_proj",
    "ffn_down_shexp": "mlp.shared_expert.down_proj",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
}
_BY_ARCHITECTURE = {
    "gemma3n": {
        "altup_correct_coef": "altup.correction_coefs",
        "altup_predict_coef": "altup.prediction_coefs",
        "altup_router": "altup.modality_router",
        "laurel_l": "laurel.linear_left",
        "laurel_r": "laurel.linear_right",
    },
    "gemma4": {"ffn_gate_inp": "router.proj"},
    "lfm2": {
        "attn_output": "self_attn.out_proj",
        "ffn_gate": "feed_forward.w1",
        "ffn_up": "feed_forward.w3",
        "ffn_down": "feed_forward.w2",
        "shortconv.in_proj": "conv.in_proj",
        "shortconv.out_proj": "conv.out_proj",
    },
    "phi3": {"ffn_up": "mlp.gate_up_proj"},
}
_DELTA_NET = {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_out": "linear_attn.out_proj",
}
_OUTSIDE_BLOCKS = {
    "token_embd": "embed_tokens",
    "output": "lm_head",
    "per_layer_token_embd": "embed_tokens_per_layer",
    "per_layer_model_proj": "per_layer_model_projection",
}
_LISTS = {"altup_proj": "altup_projections", "altup_unembd_proj": "altup_unembed_projections"}


class LayerNames:
    """Translates between the layers of `model` and transformers' modules."""

    def __init__(self, model: Decoder) -> None:
        self._model = model
        self.theirs = _transformers_names(model)
        self._ours = {theirs: name for name, theirs in self.theirs.items()}

    def ours(self, module: str) -> str:
        """The layer that `module` stands for. An unknown one keeps its name."""
        if module.startswith(_VIEW):
            return module.removeprefix(_VIEW)
        inner = _DECODER.sub("", module).replace(".block_sparse_moe.", ".mlp.")
        if (old := _OLD_EXPERT.fullmatch(inner)) and old[3] in _OLD_ROLES:
            return f"blk.{old[1]}.experts.{old[2]}.ffn_{_OLD_ROLES[old[3]]}"
        return self._ours.get(inner, module)

    def reordered(
        self, module: str, a: Tensor, b: Tensor, to_gguf: bool = False
    ) -> tuple[Tensor, Tensor]:
        """The factors of `module`, with its inputs and outputs in the other format's order."""
        if module.startswith(_VIEW):
            return a, b
        model, name = self._model, self.ours(module)
        b = _reorder_value_heads(model, name, _reorder(model, name, b, to_gguf), 0, to_gguf)
        return _reorder_value_heads(model, name, a, 1, to_gguf), b

    def in_gguf_order(self, module: str, matrix: Tensor) -> Tensor:
        """The whole `matrix` of `module`, with its rows and columns in our order."""
        matrix = self.reordered(module, matrix, matrix, to_gguf=True)[0]
        return self.reordered(module, matrix, matrix, to_gguf=True)[1]


def _transformers_names(model: Decoder) -> dict[str, str]:
    """For each layer, its name within transformers' decoder."""
    layers, names = adaptable_layers(model), dict(_OUTSIDE_BLOCKS)
    roles = _IN_BLOCK | _BY_ARCHITECTURE.get(model.config.architecture, {})
    roles |= _DELTA_NET if _delta_net(model) else {}
    for i in range(len(model.blk)):
        names |= {f"blk.{i}.{role}": f"layers.{i}.{theirs}" for role, theirs in roles.items()}
    for ours, theirs in _LISTS.items():
        names |= {f"{ours}.{i}": f"{theirs}.{i}" for i in range(len(getattr(model, ours, ())))}
    return {name: theirs for name, theirs in names.items() if name in layers}


def _delta_net(model: Decoder) -> DeltaNetSizes | None:
    return next((layer.delta_net for layer in model.config.layers if layer.delta_net), None)


def _reorder_value_heads(
    model: Decoder, name: str, matrix: Tensor, dimension: int, to_gguf: bool
) -> Tensor:
    sizes = _delta_net(model)
    found = value_head_order(name.rpartition(".")[2], *sizes) if sizes else None
    if found is None or (found[0], len(found[1])) != (dimension, matrix.shape[dimension]):
        return matrix
    return matrix.index_select(dimension, found[1] if to_gguf else found[1].argsort())


def _reorder(model: Decoder, name: str, b: Tensor, to_gguf: bool = False) -> Tensor:
    """transformers turns row i of a head with row i + half; GGUF's llama, 2i with 2i + 1."""
    found = re.fullmatch(r"blk\.\d+\.attn_[qk]", name)
    if not (found and any(isinstance(m, Rotary) and m.interleaved for m in model.children())):
        return b
    half = model.config.layers[0].head_size // 2  # `blk` may be longer; all have one rotary
    if len(b) % (2 * half):
        return b  # another model's, which the caller reports
    return b.unflatten(0, (-1, 2, half) if to_gguf else (-1, half, 2)).transpose(1, 2).flatten(0, 2)
