"""`PreTrainedModel` over a decoder."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from itertools import chain
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    Cache,
    GenerationConfig,
    GenerationMixin,
    PreTrainedModel,
)
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast

from ailia_kernels.torch_internals import is_hooked
from ailia_py.errors import InvalidInputError, StateError, UnsupportedError
from ailia_py.models import Decoder
from ailia_py.models.batch import Batch
from ailia_py.research.checkpointing import gradient_checkpointing
from ailia_py.research.recording import record

from .cache import AiliaCache, past_of
from .configuration import AiliaConfig, config_of, generation_config_of
from .inputs import Call, checked_call, image_positions
from .media_ids import Criteria, Processors
from .peft_support import check_peft_configs, offer_layers
from .replayed import ReplayedBatch
from .trained_weights import frozen_keys, save_trained

__all__ = ["AiliaForCausalLM"]

_MEDIA_ARGUMENTS = "pixel_values", "pixel_values_videos", "input_features"


class AiliaForCausalLM(PreTrainedModel, GenerationMixin):
    """What `to_transformers` returns. `decoder` is the model that it was given."""

    config_class = AiliaConfig
    supports_gradient_checkpointing = True
    accepts_loss_kwargs = True

    def __init__(self, decoder: Decoder, padding_id: int | None = None) -> None:
        super().__init__(config_of(decoder, padding_id))
        self.post_init()  # first, or it would initialize the decoder's weights
        offer_layers(decoder)
        self.decoder = decoder
        self.scaled_embd = ScaledEmbedding(decoder) if decoder.embedding_scale != 1 else None
        self.generation_config = generation_config_of(decoder, padding_id)
        self.gradient_checkpointing = False
        self._checkpointing: dict[str, Any] = {}
        self._is_stateful = any(layer.conv_taps for layer in decoder.config.layers)
        self.training = decoder.training

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        """As in transformers' Llama, except that `input_ids` may stand beside `inputs_embeds`.

        They are then negative at media, as `prepare_inputs` makes them.
        """
        logits, outputs = self._run(
            input_ids,
            attention_mask,
            position_ids,
            cache,
            inputs_embeds,
            use_cache,
            output_attentions=output_attentions,
            output_hidden_states=output_hidden_states,
            wanted=slice(-logits_to_keep, None)
            if isinstance(logits_to_keep, int)
            else logits_to_keep,
            **kwargs,
        )
        loss, shifted = None, kwargs.get("shift_labels")
        if labels is not None:
            if (shape := (labels if shifted is None else shifted).shape) != logits.shape[:2]:
                raise InvalidInputError(
                    f"labels are {list(shape)}, and there are logits for {list(logits.shape[:2])}"
                )
            size = self.config.vocab_size
            loss = self.loss_function(logits.contiguous(), labels, vocab_size=size, **kwargs)
            self._check_trainable(loss)
        result = CausalLMOutputWithPast(
            loss, logits, outputs.cache, outputs.hidden_states, outputs.attentions
        )
        as_dict = self.config.return_dict if return_dict is None else return_dict
        return result if as_dict else result.to_tuple()

    def _run(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        *,
        wanted: Tensor | slice,
        **kwargs: Any,
    ) -> tuple[Tensor, BaseModelOutputWithPast]:
        """The logits of the `wanted` columns, and all else."""
        if media := [name for name in _MEDIA_ARGUMENTS if kwargs.get(name) is not None]:
            raise UnsupportedError(
                f"{media[0]} is not taken; pass the ids and embeddings from prepare_inputs"
            )
        cache = kwargs.get("past_key_values") if cache is None else cache  # its older name
        decoder, cached = self.decoder, cache.get_seq_length() if isinstance(cache, Cache) else 0
        call = checked_call(decoder, input_ids, inputs_embeds, attention_mask, position_ids, cached)
        states, attentions = (
            getattr(self.config, name) if kwargs.get(name) is None else kwargs[name]
            for name in ("output_hidden_states", "output_attentions")
        )
        checkpointed = self.gradient_checkpointing and self.training and torch.is_grad_enabled()
        use_cache = self.config.use_cache if use_cache is None else use_cache
        if cache is None and use_cache and not checkpointed and call.sequences is None:
            cache = AiliaCache()

        with ExitStack() as stack:
            if decoder.weight_mode == "packed":  # the kernels choose their own precision
                stack.enter_context(torch.autocast(decoder.device.type, enabled=False))
            logits = None if states or attentions else self._replay(call, cache, wanted)
            outputs = BaseModelOutputWithPast(cache=cache)
            if logits is None:
                if checkpointed and not attentions:  # the second run would miss their hooks
                    stack.enter_context(gradient_checkpointing(decoder, **self._checkpointing))
                if states or attentions:
                    passes = stack.enter_context(record(decoder, attentions))
                logits, hidden = self._run_padded(call, cache, wanted)
                outputs = BaseModelOutputWithPast(
                    hidden,
                    cache,
                    (*passes[0].hidden_states[:-1], hidden) if states else None,
                    tuple(passes[0].attentions) if attentions else None,
                )
        if decoder.config.rope_sections and isinstance(cache, AiliaCache):
            cache.ids = call.ids if cache.ids is None else torch.cat([cache.ids, call.ids], 1)
        return logits, outputs

    def _run_padded(
        self, call: Call, cache: Cache | None, wanted: Tensor | slice
    ) -> tuple[Tensor, Tensor]:
        """On tensors [batch, tokens, width], as hooks expect. Also gives the last norm's output."""
        decoder, embeddings = self.decoder, call.embeddings
        past = None if cache is None else past_of(cache, decoder, len(call.ids))
        positions = image_positions(call, cache) if decoder.config.rope_sections else call.positions
        if embeddings is None and self.scaled_embd is not None:
            embeddings = self.scaled_embd(call.ids)
        batch = Batch(positions, call.sequences, past, wanted)
        mask = None if call.real.all() else call.real
        logits = decoder(call.ids, embeddings=embeddings, attention_mask=mask, batch=batch)
        assert batch.hidden is not None
        return logits, batch.hidden

    def _replay(self, call: Call, cache: Cache | None, wanted: Tensor | slice) -> Tensor | None:
        """The logits from the engine's steps, if the cache is for those and the call suits them."""
        if not (
            isinstance(cache, AiliaCache)
            and cache.replayed is not None
            and call.positions is None
            and isinstance(wanted, slice)
            and wanted.stop is None
            and not torch.is_grad_enabled()
            and not (self.scaled_embd is not None and is_hooked(self.scaled_embd))
        ):
            return None
        count = len(range(call.ids.shape[1])[wanted])
        return cache.replayed.run(self.decoder, call.ids, call.embeddings, call.real, count)

    def _check_trainable(self, result: Tensor) -> None:
        is_training = self.training and torch.is_grad_enabled()
        if is_training and not any(x.requires_grad for x in chain([result], self.parameters())):
            raise StateError(
                "every weight is frozen, so there is nothing to train; add an adapter with "
                "peft.get_peft_model or attach_lora"
            )

    def _prepare_cache_for_generation(
        self,
        generation_config: GenerationConfig,
        model_kwargs: dict[str, Any],
        generation_mode: Any,
        batch_size: int,
        max_cache_length: int,
    ) -> None:
        if model_kwargs.get("cache") is not None or generation_config.use_cache is False:
            return super()._prepare_cache_for_generation(
                generation_config, model_kwargs, generation_mode, batch_size, max_cache_length
            )
        if (kind := generation_config.cache_implementation) not in (None, "dynamic"):
            raise UnsupportedError(f"cache_implementation={kind!r} is not supported; leave it out")
        rows = batch_size * max(generation_config.num_beams, generation_config.num_return_sequences)
        n_ctx = max_cache_length + 1
        fusable = self.decoder.watcher.survey().fusable
        replayed = ReplayedBatch(self.decoder, rows, n_ctx) if fusable else None
        model_kwargs["cache"] = AiliaCache(n_ctx, replayed)
        return None

    def _get_logits_processor(self, *args: Any, **kwargs: Any) -> Processors:
        return Processors(super()._get_logits_processor(*args, **kwargs))

    def _get_stopping_criteria(self, *args: Any, **kwargs: Any) -> Criteria:
        return Criteria(super()._get_stopping_criteria(*args, **kwargs))

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, inputs_embeds: Tensor | None = None, **kwargs: Any
    ) -> dict[str, Any]:
        """Keeps the ids beside the prompt's embeddings, and drops those that the cache holds."""
        cache, mask = kwargs.get("cache"), kwargs.get("attention_mask")
        is_whole = mask is not None and mask.shape == input_ids.shape
        if cache is not None and is_whole and kwargs.get("next_sequence_length") is None:
            # captum's own loop does not say how many are new.
            kwargs["next_sequence_length"] = input_ids.shape[1] - cache.get_seq_length()
        inputs = super().prepare_inputs_for_generation(
            input_ids, inputs_embeds=inputs_embeds, **kwargs
        )
        embeddings = inputs.get("inputs_embeds")
        if embeddings is not None and input_ids.shape[1] >= embeddings.shape[1]:
            inputs["input_ids"] = input_ids[:, -embeddings.shape[1] :]
        return inputs

    @property
    def device(self) -> torch.device:
        return self.decoder.device

    @property
    def dtype(self) -> torch.dtype:
        return self.decoder.dtype

    @property
    def base_model(self) -> nn.Module:
        """All but the head. It is no submodule, so that each layer has one name."""
        return Backbone(self)

    @property
    def lm_head(self) -> nn.Module:
        return self.decoder.output

    def get_output_embeddings(self) -> nn.Module:
        return self.decoder.output

    def set_output_embeddings(self, head: nn.Module) -> None:
        self.decoder.output = head

    def get_input_embeddings(self) -> nn.Module:
        """The module whose output is what `inputs_embeds` takes."""
        return self.decoder.token_embd if self.scaled_embd is None else self.scaled_embd

    def set_input_embeddings(self, table: nn.Module) -> None:
        if table is not self.scaled_embd:
            self.decoder.token_embd = table

    def get_decoder(self) -> nn.Module:
        return self.base_model

    def resize_token_embeddings(self, new_num_tokens: int | None = None, **_: Any) -> nn.Module:
        if new_num_tokens not in (None, self.config.vocab_size):
            raise UnsupportedError(
                f"the vocabulary is the GGUF's, of {self.config.vocab_size:,} tokens, and cannot "
                f"become {new_num_tokens:,}; use a token that it has to spare"
            )
        return self.get_input_embeddings()

    def num_parameters(self, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
        """Counts a packed layer's weights, not its bytes."""
        if only_trainable:
            return super().num_parameters(True, exclude_embeddings)
        table = self.config.vocab_size * self.config.hidden_size
        return self.decoder.num_parameters() - exclude_embeddings * table

    def _init_weights(self, module: nn.Module) -> None:
        """They come from the file."""

    def _set_gradient_checkpointing(
        self,
        enable: bool = True,
        gradient_checkpointing_func: Callable[..., Any] = checkpoint,
        every_n_layers: int = 1,
    ) -> None:
        self.gradient_checkpointing = enable
        self._checkpointing = {"checkpoint": gradient_checkpointing_func, "every": every_n_layers}

    def enable_input_require_grads(self) -> None:
        """Only reentrant checkpointing needs that hook, which would keep every block unfused."""

    def disable_input_require_grads(self) -> None:
        """There is no hook to remove."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "peft_config":
            check_peft_configs(value)
        if name == "lm_head":  # or it would become a submodule that nothing calls
            self.set_output_embeddings(value)
        else:
            super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError as error:
            if name == "decoder" or name.startswith("_") or not hasattr(self.decoder, name):
                raise
            hint = "use model.decoder, which is also what ailia_py's functions take"
            raise AttributeError(f"{error}; {hint}") from None

    @property
    def _keys_to_ignore_on_save(self) -> set[str]:
        """What `Trainer` does not miss in a checkpoint."""
        return frozen_keys(self)

    @_keys_to_ignore_on_save.setter
    def _keys_to_ignore_on_save(self, _: object) -> None:
        pass

    def save_pretrained(
        self, save_directory: str | os.PathLike[str], is_main_process: bool = True, **_: Any
    ) -> None:
        """Write only the weights that are being trained, which is what `Trainer` resumes from."""
        if is_main_process:
            save_trained(self, save_directory)

    @classmethod
    def from_pretrained(cls, *_: Any, **__: Any) -> NoReturn:
        raise UnsupportedError(
            "this model's weights are in a GGUF; use to_transformers(load_model(path)), and then "
            "load what was trained"
        )


class Backbone(nn.Module):
    """Takes the model's arguments, and gives `last_hidden_state` in place of logits."""

    def __init__(self, view: AiliaForCausalLM) -> None:
        super().__init__()
        self.view, self.config = view, view.config

    def forward(self, *args: Any, **kwargs: Any) -> BaseModelOutputWithPast:
        outputs = self.view._run(*args, wanted=slice(0), **kwargs)[1]
        self.view._check_trainable(outputs.last_hidden_state)
        return outputs


class ScaledEmbedding(nn.Module):
    """The table's rows times the model's factor, as transformers' Gemma has them."""

    decoder: Decoder

    def __init__(self, decoder: Decoder) -> None:
        super().__init__()
        vars(self)["decoder"] = decoder  # not as a submodule

    @property
    def weight(self) -> Any:
        return self.decoder.token_embd.weight

    def forward(self, ids: Tensor) -> Tensor:
        return self.decoder.embed(ids)


AutoConfig.register(AiliaConfig.model_type, AiliaConfig)
AutoModelForCausalLM.register(AiliaConfig, AiliaForCausalLM)  # pipelines check for that
