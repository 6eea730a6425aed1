"""What evaluation harnesses use: a prompt's log-probabilities, and the tokenizer's routes."""

import pytest
import requests
import torch

from ailia_py.server import COMPLETION_URL
from support.serving import HELLO, events_of
from support.tiny import tiny_llama

TEXT = "Hello, 世界<|im_end|> again"


def scores_of(site, **fields):
    body = {"echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0} | fields
    return site.post(body, COMPLETION_URL).json()["choices"]


def test_a_prompts_scores_are_those_of_transformers(llama):
    prompts = [tiny_llama().tokenizer.encode(text).ids for text in (TEXT, "Hello, you")]
    for _ in range(2):  # the second time, both are cached
        for ids, choice in zip(prompts, scores_of(llama, prompt=prompts), strict=True):
            with torch.no_grad():
                rows = tiny_llama().reference(torch.tensor([ids])).logits[0].log_softmax(1)
            expected = [*rows[range(len(ids) - 1), ids[1:]].tolist(), rows[-1].max().item()]
            first, *rest = choice["logprobs"]["token_logprobs"]
            nothing, *tops = choice["logprobs"]["top_logprobs"]
            assert (first, nothing, rest) == (None, None, pytest.approx(expected, abs=1e-3))
            best = [max(top.values()) for top in tops]
            assert best == pytest.approx(rows.amax(1).tolist(), abs=1e-3)


@pytest.mark.parametrize(("count", "ending"), [(0, []), (1, ["<|im_end|>"])])
def test_a_stop_token_is_listed_as_scorers_drop_the_last_entry(llama, count, ending):
    llama.say("")
    [choice] = scores_of(llama, prompt=[70, 71], max_tokens=count)
    assert (len(choice["text"]), choice["logprobs"]["tokens"][2:]) == (2, ending)


@pytest.mark.parametrize("site", ["llama", "gemma"])
def test_offsets_point_at_the_tokens_and_the_stream_adds_up(site, request):
    site, fields = request.getfixturevalue(site), {"prompt": "It is é day", "max_tokens": 9}
    site.say(" today", " today")
    [choice] = scores_of(site, **fields)
    scores, text = choice["logprobs"], choice["text"]
    assert text == "It is é day today"
    for token, offset in zip(scores["tokens"], scores["text_offset"], strict=True):
        assert text.startswith(token, offset) or token[0] in "<\\"
    body = fields | {"echo": True, "logprobs": 1, "stream": True}
    pieces = [each["choices"][0] for each in events_of(site.post(body, COMPLETION_URL))]
    assert "".join(piece["text"] for piece in pieces) == text
    listed = [piece["logprobs"] for piece in pieces if piece["logprobs"]]
    for key in "tokens", "text_offset":
        assert [entry for each in listed for entry in each[key]] == scores[key]


def test_both_servers_shapes_give_the_tokens_of_the_tokenizers_library(llama):
    ids = tiny_llama().tokenizer.encode(TEXT).ids
    assert llama.post({"content": TEXT}, "/tokenize").json()["tokens"] == ids
    answer = llama.post({"prompt": TEXT, "return_token_strs": True}, "/tokenize").json()
    assert (answer["tokens"], answer["count"], answer["max_model_len"]) == (ids, len(ids), 2048)
    assert answer["token_strs"] == tiny_llama().tokenizer.encode(TEXT).tokens
    assert llama.post({"tokens": ids}, "/detokenize").json() == {"content": TEXT, "prompt": TEXT}


def test_pieces_are_text_or_bytes(llama):
    body = {"content": TEXT, "with_pieces": True, "parse_special": False}
    tokens = llama.post(body, "/tokenize").json()["tokens"]
    pieces = [each["piece"] for each in tokens]
    assert b"".join(p.encode() if isinstance(p, str) else bytes(p) for p in pieces) == TEXT.encode()
    assert llama.engine.model.tokenizer.eos_id not in [each["id"] for each in tokens]


@pytest.mark.parametrize(
    ("body", "has_bos"),
    [
        ({"content": "Hi"}, False),
        ({"content": "Hi", "add_special": True}, True),
        ({"prompt": "Hi"}, True),
        ({"prompt": "Hi", "add_special_tokens": False}, False),
    ],
)
def test_each_shape_has_its_own_default_for_bos(gemma, body, has_bos):
    first = gemma.post(body, "/tokenize").json()["tokens"][0]
    assert (first == gemma.engine.model.tokenizer.bos_id) == has_bos


def test_a_chat_is_counted_as_its_reply_counts_it(llama):
    count = llama.post({"messages": HELLO}, "/tokenize").json()["count"]
    assert count == llama.chat(max_tokens=1).usage.prompt_tokens


def test_the_tokenizer_names_its_ends(gemma):
    info = requests.get(f"{gemma.url}/tokenizer_info").json()
    assert (info["bos_token"], info["eos_token"]) == ("<bos>", "<eos>")


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/tokenize", {}, "content"),
        ("/tokenize", {"content": "a", "messages": HELLO}, "content"),
        ("/tokenize", {"prompt": 1}, "prompt"),
        ("/detokenize", {"tokens": [1, 512]}, "tokens"),
        ("/detokenize", {"tokens": [-1]}, "tokens"),
    ],
)
def test_bad_input(llama, path, body, param):
    response = llama.post(body, path)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
