"""A tiny Gemma 4 whose weights are set so that it behaves like a chat model, in any process.

It answers `ANSWER` and a random digit. With thinking on it first thinks `THOUGHT`; with tools it
calls one, and answers once it has a result. Each token selects its successor through the output
head, and two attention layers notice `<|think|>` and `<|tool>` anywhere in the prompt.
"""

import copy
import functools
import itertools

import gguf
import numpy as np

from ailia_loaders.gguf.file import GGUFFile
from ailia_loaders.tokenizer import Tokenizer
from support import tiny_tokenizers
from support.tiny import Tiny, tiny_gemma4

ANSWER, THOUGHT = "Hi 世!", "?"

_WIDTH, _HEAD = 256, 64
_OTHER, _THINKING, _TOOLS, _FEATURES = 0, 1, 2, 64  # axes of the stream; media uses the rest
_KEYS = {
    "context_length": 4096,
    "embedding_length": _WIDTH,
    "feed_forward_length": 32,
    "attention.head_count": 1,
    "attention.head_count_kv": 1,
    "attention.key_length": _HEAD,
    "attention.key_length_swa": _HEAD,
    "attention.layer_norm_rms_epsilon": 1e-6,
    "attention.sliding_window_pattern": False,
}


@functools.cache
def talker():
    """Has the paths `.model`, `.projector` and `.assistant`."""
    files = _tiny_whose_media_avoids_the_features()
    files.model, files.assistant = files.folder / "model.gguf", files.folder / "assistant.gguf"
    files.projector = files.mmproj()
    metadata = GGUFFile(tiny_gemma4().gguf()).metadata
    vocabulary = {key: value for key, value in metadata.items() if key.startswith("tokenizer.")}
    tokenizer = Tokenizer(metadata)
    embeddings, head, axis = _tables(tokenizer)

    tensors = {"token_embd": embeddings, "output": head, "output_norm": np.ones(_WIDTH)}
    for layer, (token, flag) in enumerate([("<|think|>", _THINKING), ("<|tool>", _TOOLS)]):
        block = _idle_block()
        block["attn_v"][0, axis[tokenizer.token_id(token)]] = block["attn_output"][flag, 0] = 1
        tensors |= {f"blk.{layer}.{name}": value for name, value in block.items()}
    _write(files.model, "gemma4", _KEYS | {"block_count": 2}, vocabulary, tensors)

    # It sees only the newest token, so most of its drafts are right and some are not.
    tensors = {"token_embd": head, "output_norm": np.ones(_WIDTH)}
    tensors["nextn.pre_projection"] = np.eye(_WIDTH, 2 * _WIDTH)
    tensors["nextn.post_projection"] = np.eye(_WIDTH)
    tensors |= {f"blk.0.{name}": value for name, value in _idle_block().items()}
    keys = _KEYS | {"block_count": 1, "embedding_length_out": _WIDTH}
    _write(files.assistant, "gemma4-assistant", keys, vocabulary, tensors)
    return files


def _tables(tokenizer):
    """The embeddings, the head, and the axis of each token that has one."""
    token = tokenizer.token_id

    def spell(text):
        return [token(f"<0x{byte:02X}>") for byte in text.encode()]

    answer, digits = spell(ANSWER), spell("01234567")
    thought = [token("<|channel>"), *tokenizer.encode("thought"), *spell(f"\n{THOUGHT}")]
    thought.append(token("<channel|>"))
    starts = [token("\n"), thought[-1], token("<tool_response|>")]
    named = dict.fromkeys([*answer, *thought, *starts, token("<|think|>"), token("<|tool>")])
    axis = {id: index for index, id in enumerate(named, _TOOLS + 1)}

    embeddings, head = np.zeros((2, len(tokenizer), _WIDTH))
    for id in range(len(tokenizer)):
        embeddings[id, axis.get(id, _OTHER)] = 1
    pairs = [*itertools.pairwise(answer), *itertools.pairwise(thought)]
    pairs += [(start, answer[0]) for start in starts] + [(answer[-1], each) for each in digits]
    for before, after in pairs:
        head[after, axis[before]] = 5
    head[token("<turn|>"), _OTHER] = 5
    head[token("<|tool_call>"), [axis[starts[0]], axis[starts[1]], _TOOLS]] = 4, 4, 2
    head[thought[0], [axis[starts[0]], _THINKING]] = 4, 3
    # Inside a call, where it may not stop, it takes these if the grammar lets it.
    head[[token(":"), token("}"), token('<|"|>')], _OTHER] = 2, 2, 3
    return embeddings, head, axis


def _idle_block():
    """Adds nothing to the stream. With no queries, it attends evenly to every position."""
    norms = "attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm"
    return {
        **{name: np.ones(_WIDTH) for name in norms},
        **{name: np.ones(_HEAD) for name in ("attn_q_norm", "attn_k_norm")},
        **{name: np.zeros((_HEAD, _WIDTH)) for name in ("attn_q", "attn_k", "attn_v")},
        **{name: np.zeros((32, _WIDTH)) for name in ("ffn_gate", "ffn_up")},
        "attn_output": np.zeros((_WIDTH, _HEAD)),
        "ffn_down": np.zeros((_WIDTH, 32)),
        "layer_output_scale": np.ones(1),
    }


def _tiny_whose_media_avoids_the_features():
    model = copy.deepcopy(tiny_gemma4().reference)
    for embedder in model.model.embed_vision, model.model.embed_audio:
        embedder.embedding_projection.weight[:_FEATURES] = 0
    return Tiny(model, tiny_gemma4().tokenizer, tiny_tokenizers.GEMMA4_TEMPLATE)


def _write(path, architecture, keys, vocabulary, tensors):
    writer = gguf.GGUFWriter(path, architecture)
    prefixed = {f"{architecture}.{key}": value for key, value in keys.items()}
    for key, value in (prefixed | vocabulary).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, values in tensors.items():
        writer.add_tensor(f"{name}.weight", values.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
