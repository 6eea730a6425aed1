"""A GBNF grammar keeps its language on the way to llguidance."""

import itertools
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ailia_py.chat import parse_grammar
from ailia_py.chat.grammar.lark import accepts
from ailia_py.errors import InvalidInputError
from support.chat import prompt_for
from support.constrained import chat_of

LETTERS, LONGEST = "aé\n", 3
TEXTS = {"".join(x) for n in range(LONGEST + 1) for x in itertools.product(LETTERS, repeat=n)}
LEAVES = {
    '"a"': {"a"},
    r'"a\u00e9"': {"aé"},
    '""': {""},
    r"[a\n]": {"a", "\n"},
    r"[^\x00-a]": {"é"},
    ".": set(LETTERS),
}
REPEATS = {"*": (0, 9), "+": (1, 9), "?": (0, 1), "{2}": (2, 2), "{1,2}": (1, 2), "{2,}": (2, 9)}
NAMES = ["root", "my-rule", "myRule"]


def matches(source, text):
    return accepts(f"start: answer\n{parse_grammar(source).rules}", text)


def joined(first, second):
    return {a + b for a in first for b in second} & TEXTS


def expression(draws, names, depth):
    """Its GBNF, and a function from the rules' short texts to its own."""
    kind = draws.choice(["leaf", "name", *["both", "either", "repeat"] * bool(depth)])
    if kind == "name" and names:
        name = draws.choice(names)
        return name, lambda rules: rules[name]
    if kind in ("leaf", "name"):
        leaf = draws.choice(list(LEAVES))
        return leaf, lambda rules: LEAVES[leaf]
    (a, first), (b, second) = (expression(draws, names, depth - 1) for _ in range(2))
    if kind == "both":
        return f"({a} {b})", lambda rules: joined(first(rules), second(rules))
    if kind == "either":
        return f"({a} |\r\n # or\n {b})", lambda rules: first(rules) | second(rules)
    sign, (least, most) = draws.choice(list(REPEATS.items()))

    def repeated(rules):
        powers = itertools.accumulate([first(rules)] * most, joined, initial={""})
        return set().union(*list(powers)[least:])

    return a + sign, repeated


@pytest.mark.parametrize("recursive", [False, True])
def test_random_grammars_match_exactly_their_own_short_texts(recursive):
    draws = random.Random(0)
    for _ in range(12):
        rules = {
            name: expression(draws, NAMES if recursive else NAMES[index + 1 :], 3)
            for index, name in enumerate(NAMES)
        }
        source = "\n".join(f'{name} ::= {text} | "aaaa"' for name, (text, _) in rules.items())
        found, before = dict.fromkeys(NAMES, frozenset()), None
        while found != before:
            found, before = {name: texts(found) for name, (_, texts) in rules.items()}, found
        grammar = f"start: answer\n{parse_grammar(source).rules}"
        assert {text for text in TEXTS if accepts(grammar, text)} == found["root"], source


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ('root ::= word end\nword ::= [a-z]+\nend ::= "x" | "(" root', "abx"),
        (r'root ::= "\[\"\\" [-\]/] [&&~~-]', '["\\/-'),
        ('\ufeffroot ::= ("a" | ) "\\U0001F600"{0} start\r\nstart ::= "#"', "#"),
    ],
)
def test_what_a_naive_translation_gets_wrong(source, text):
    assert matches(source, text)
    assert not matches(source, text + "!")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ('start ::= "a"', "no rule called root"),
        ('root ::= "a"\n  | b', "line 2, at 'b': no rule has this name"),
        ('root ::= "a', "never closed"),
        ('root ::= ("a"', "bracket open"),
        ("root ::= <think>", "angle brackets"),
        (r"root ::= [\d]", "no escape"),
        ('root ::= "a"{3,2}', "must rise"),
        ("root ::= root", "matches no text"),
        ("root ::= " + "(" * 99 + ")" * 99, "nested deeper"),
        ("root::=r0 " + "".join(f"r{i}::=r{i + 1} " for i in range(9999)) + "r9999::=.", "levels"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_grammar_is_told_why(source, cause):
    with pytest.raises(InvalidInputError, match=cause):
        parse_grammar(source)


def test_rules_that_double_at_each_level_are_not_written_out():
    doubling = "".join(f"r{i} ::= r{i + 1} r{i + 1}\n" for i in range(60))
    assert matches(f'root ::= r0 | "b"\n{doubling}r60 ::= "a"', "b")


@given(st.text('ab"[]()|*{},1^-\\x.: =#\n', max_size=14))
def test_any_text_is_a_grammar_or_a_clear_error(text):
    try:
        assert parse_grammar(f"root ::= {text}").rules
    except InvalidInputError as error:
        assert "cannot be enforced" not in str(error)


@pytest.mark.parametrize(
    ("form", "opening"),
    [
        ("system", ""),
        ("json", "<think>Hm.</think>\n\n"),
        ("xml", "Hm.</think>\n\n"),
        ("gemma", "<|channel>thought\nHm.<channel|>"),
        ("harmony", "<|channel|>final<|message|>"),
    ],
)
def test_a_grammar_holds_the_answer_and_leaves_the_thought_free(form, opening):
    chat, answer = chat_of(form), parse_grammar('root ::= "yes" | "no"')
    prompt = prompt_for(chat, thinking=True, response_format=answer)
    assert prompt == prompt_for(chat, thinking=True)

    def allows(text):
        constraint = chat.constraint(prompt, response_format=answer)
        for token in [*chat.tokenizer.encode(text), min(chat.tokenizer.stop_ids)]:
            if (mask := constraint.allowed()) is not None and not mask[token]:
                return False
            constraint.accept(token)
        return True

    assert [allows(opening + text) for text in ("no", "n", "no.", "maybe")] == [True] + [False] * 3
