import pytest

from support.chat import prompt_for, record, tool
from support.constrained import chat_of

OPENINGS = {
    "gemma": "<|channel>",
    "json": "<think>",
    "json-text": "<think>",
    "harmony": "<|channel|>analysis<|message|>",
}


@pytest.mark.parametrize("tools", [None, [tool("f", record())]], ids=["plain", "tools"])
@pytest.mark.parametrize("budget", [1, 12])
@pytest.mark.parametrize("name", OPENINGS)
def test_a_model_that_would_think_for_ever_is_stopped_at_the_budget(name, budget, tools):
    chat = chat_of(name)
    encode, prompt = chat.tokenizer.encode, prompt_for(chat, tools=tools, thinking=True)
    parser, constraint = chat.parser(prompt), chat.constraint(prompt, thinking_budget=budget)

    def takes(token):
        if (mask := constraint.allowed()) is not None and not mask[token]:
            return False
        constraint.accept(token)
        parser.feed(token)
        return True

    [letter] = encode("z")
    assert all(map(takes, encode(OPENINGS[name])))
    assert [takes(letter) for _ in range(budget + 1)] == [True] * budget + [False]
    while parser.state == "thought":
        [token] = constraint.allowed().nonzero()[:, 0].tolist()
        assert takes(token)
    again = "<|start|>assistant" * (name == "harmony") + OPENINGS[name]
    assert not all(map(takes, encode(again))) or parser.state == "content"
    assert parser.partial_reply().reasoning == "z" * budget
