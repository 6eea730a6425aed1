"""Tiny seeded transformers models, saved as checkpoints and converted on demand.

    tiny = tiny_gemma4()                    # with config overrides: tiny_gemma4(sliding_window=4)
    tiny.reference(torch.tensor([ids]))     # the transformers model, in float32
    tiny.gguf("Q4_K_M"), tiny.mmproj()      # paths

Equal arguments give the same object for the whole test run, so change neither its model nor its
files: copy them first.
"""

import contextlib
import functools
import io
import json
import tempfile
from pathlib import Path

import torch
import transformers

from ailia_loaders.convert import convert, convert_projector
from support import tiny_tokenizers

LLAMA = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {"rope_type": "default", "rope_theta": 50_000.0},
    "vocab_size": 512,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
IDEFICS3_VISION = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 64,
    "patch_size": 16,
}
GEMMA4 = {
    "hidden_size": 256,
    "intermediate_size": 256,
    "use_double_wide_mlp": True,
    "num_hidden_layers": 6,
    # llama.cpp agrees with transformers only if the last two cache owners are sliding, then global.
    "layer_types": ["sliding_attention", "full_attention"] * 3,
    "num_kv_shared_layers": 2,
    "sliding_window": 8,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "global_head_dim": 128,
    "hidden_size_per_layer_input": 256,
    "final_logit_softcapping": 30.0,
    "max_position_embeddings": 4096,
    "vocab_size": 768,
    "vocab_size_per_layer_input": 768,
}
GEMMA4_VISION = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "use_clipped_linears": True,
}
GEMMA4_AUDIO = {
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "subsampling_conv_channels": [128, 8],
    "output_proj_dims": 96,
}


class Tiny:
    """`.reference` (transformers), `.tokenizer` (tokenizers) and their checkpoint `.folder`."""

    def __init__(self, reference, tokenizer, template, **special_tokens):
        self._temporary = tempfile.TemporaryDirectory(
            prefix="ailia-tiny-", ignore_cleanup_errors=True
        )
        self.folder = Path(self._temporary.name) / f"tiny-{reference.config.model_type}"
        self.reference, self.tokenizer = reference, tokenizer
        with contextlib.redirect_stderr(io.StringIO()):
            reference.save_pretrained(self.folder)
        tokenizer.save(str(self.folder / "tokenizer.json"))
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", **special_tokens}
        (self.folder / "tokenizer_config.json").write_text(json.dumps(settings))
        (self.folder / "chat_template.jinja").write_text(template, "utf-8")

    def gguf(self, type="F32"):
        return self._converted(convert, f"model-{type}.gguf", type)

    def mmproj(self, type="F32"):
        return self._converted(convert_projector, f"mmproj-{type}.gguf", type)

    def _converted(self, converter, name, type):
        path = self.folder.with_name(name)
        if not path.exists():
            with contextlib.redirect_stderr(io.StringIO()):  # tests of the CLI read stderr
                converter(self.folder, path, type)
        return path


def _cached(build):
    built = {}

    @functools.wraps(build)
    def cached(**arguments):
        key = json.dumps(arguments, sort_keys=True)
        if key not in built:
            with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
                built[key] = build(**json.loads(key))  # a copy: configs change what they are given
        return built[key]

    return cached


@_cached
def tiny_llama(*, seed=0, model_type="llama", **overrides):
    """Grouped heads, an untied head and ChatML. `model_type` may also be "mistral"."""
    config = transformers.AutoConfig.for_model(model_type, **LLAMA | overrides)
    model = randomize(transformers.AutoModelForCausalLM.from_config(config), seed)
    tokenizer = tiny_tokenizers.byte_level_tokenizer()
    template = tiny_tokenizers.CHATML_TEMPLATE
    return Tiny(model, tokenizer, template, bos_token="<|im_start|>", eos_token="<|im_end|>")


@_cached
def tiny_idefics3(*, seed=0, vision=None, scale_factor=2, longest_edge=256, **overrides):
    """Tiles of 64 pixels and 4 tokens, up to 4 a side. `vision` overrides the encoder's config."""
    tokenizer = tiny_tokenizers.byte_level_tokenizer(tiny_tokenizers.IDEFICS3_TOKENS)
    config = transformers.Idefics3Config(
        text_config={"model_type": "llama"} | LLAMA | overrides,
        vision_config=IDEFICS3_VISION | (vision or {}),
        scale_factor=scale_factor,
        image_token_id=tokenizer.token_to_id("<image>"),
        pad_token_id=0,
    )
    model = randomize(transformers.Idefics3ForConditionalGeneration(config), seed)
    template = tiny_tokenizers.IDEFICS3_TEMPLATE
    tiny = Tiny(
        model, tokenizer, template, bos_token="<|im_start|>", eos_token="<end_of_utterance>"
    )
    tile = config.vision_config.image_size
    preprocessor = {
        "image_processor_type": "Idefics3ImageProcessor",
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
        "size": {"longest_edge": longest_edge},
        "max_image_size": {"longest_edge": tile},
    }
    processor = {
        "processor_class": "Idefics3Processor",
        "image_seq_len": (tile // config.vision_config.patch_size // scale_factor) ** 2,
    }
    (tiny.folder / "preprocessor_config.json").write_text(json.dumps(preprocessor))
    (tiny.folder / "processor_config.json").write_text(json.dumps(processor))
    return tiny


@_cached
def tiny_gemma4(*, seed=0, vision=None, audio=None, **overrides):
    """Built like E2B. `vision` and `audio` override a tower's config; False leaves the tower out.

    With neither tower, the checkpoint is a text-only `Gemma4ForCausalLM`.
    """
    tokenizer = tiny_tokenizers.gemma4_tokenizer()
    text = transformers.Gemma4TextConfig(**GEMMA4 | overrides)
    if vision is False and audio is False:
        model = transformers.Gemma4ForCausalLM(text)
    else:
        names = ("boi", "boa", "image", "audio", "eoi", "eoa", "video")
        ids = map(tokenizer.token_to_id, tiny_tokenizers.GEMMA4_MEDIA_TOKENS)
        media = {f"{name}_token_id": id for name, id in zip(names, ids, strict=True)}
        config = transformers.Gemma4Config(
            text_config=text,
            vision_config=None if vision is False else GEMMA4_VISION | (vision or {}),
            audio_config=None if audio is False else GEMMA4_AUDIO | (audio or {}),
            eoa_token_index=media["eoa_token_id"],
            **media,
        )
        model = transformers.Gemma4ForConditionalGeneration(config)
    special = {f"{role}_token": f"<{role}>" for role in ("bos", "eos", "pad", "unk", "mask")}
    return Tiny(randomize(model, seed), tokenizer, tiny_tokenizers.GEMMA4_TEMPLATE, **special)


def randomize(model, seed):
    """Gives every weight a value that matters; the defaults of ones and infinities hide faults."""
    generator = torch.Generator().manual_seed(seed)
    gemma = model.config.model_type.startswith("gemma")
    for name, tensor in model.state_dict().items():
        if name.endswith("_min"):
            tensor.uniform_(-2.2, -1.2, generator=generator)
        elif name.endswith("_max"):
            tensor.uniform_(1.2, 2.2, generator=generator)
        elif name.endswith("layer_scalar"):
            tensor.uniform_(0.4, 0.9, generator=generator)
        elif name.endswith(("per_dim_scale", "position_embedding_table")):
            tensor.normal_(0, 0.7, generator=generator)
        elif name.endswith("bias"):
            tensor.normal_(0, 0.2, generator=generator)
        elif tensor.ndim > 1:
            tensor.normal_(0, tensor[0].numel() ** -0.5, generator=generator)
        else:
            tensor.uniform_(0.5, 1.5, generator=generator)
            if gemma and name.endswith("k_norm.weight"):
                tensor *= 0.15  # attention is unscaled, so real key norms are this small too
            elif gemma and name.endswith("model.norm.weight"):
                tensor *= 4  # logits large enough for the soft cap to show
    return model.eval().requires_grad_(False)
