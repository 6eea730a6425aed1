"""The grammar allows every valid answer, however it is written, and no other."""

import itertools
import json
import random
import re

import jsonschema
import pytest

from ailia_py.chat import parse_tools
from support.chat import record, tool
from support.constrained import CALLS, Held, Pairs, chat_of

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
KEYS = ["a", "ab", "b", "type", "first name", "größe", "名前", "x/y"]
TEXTS = ["", "a", "Zug", "Zürich", "😀", "a😀é", 'q"\\/', "1\n2", "\x7f", "東京", "12", "A-1"]
NUMBERS = [0, 1, -1, 7, 12, 130, -40, 0.5, -2.25, 1e-05, 2.5e-07, -3e-09, 10**25]
PATTERNS = [r"^[A-Z]", "ü|😀", r"^\d+$", r"^(?!Z).{1,3}$", r"^[^a-z]*$", "^(?=.*é)a", r'["\\]']


def random_schema(rng, depth=0):
    def some(**keywords):
        return {key: value for key, value in keywords.items() if rng.random() < 0.5}

    def child():
        return random_schema(rng, depth + 1)

    kinds = ["string", "number", "enum", "free", *["object", "array", "union"] * (depth < 3)]
    match rng.choice(kinds) if depth else "object":
        case "object":
            names = rng.sample(KEYS, rng.randint(1, 4))
            required = [name for name in names if rng.random() < 0.4]
            extra = rng.choice([False, False, True, INTEGER])
            return record(required, **{x: child() for x in names}) | {"additionalProperties": extra}
        case "array":
            return {"type": "array", "items": child()} | some(minItems=1, maxItems=2)
        case "union":
            return {"anyOf": [child(), child(), {"type": "null"}]}
        case "string":
            return STRING | some(minLength=1, maxLength=3, pattern=rng.choice(PATTERNS))
        case "number":
            low = {rng.choice(["minimum", "exclusiveMinimum"]): rng.choice([-40, -1, 0, 1e-05])}
            high = {rng.choice(["maximum", "exclusiveMaximum"]): rng.choice([7, 12, 130])}
            kind = rng.choice(["integer", "number"])
            return {"type": kind} | (high if kind == "integer" else some(**high)) | some(**low)
        case "enum":
            return {"enum": rng.sample([*TEXTS, *NUMBERS, None, True, {"a": 1, "b": ["é"]}], 4)}
    return {}


def near(schema, rng):
    """A value of about the schema's shape, valid or not."""
    if rng.random() < 0.03 or not isinstance(schema, dict) or not schema:
        return rng.choice([None, True, "é", 3, [0.5, {"k": []}], {"ü": {"b": "😀"}}])
    if "anyOf" in schema:
        return near(rng.choice(schema["anyOf"]), rng)
    if "enum" in schema:
        return rng.choice([*schema["enum"] * 3, "Zürch", 13])
    if schema["type"] == "object":
        value = {"abc": near(schema["additionalProperties"], rng)} if rng.random() < 0.2 else {}
        for name, child in schema["properties"].items():
            if rng.random() < (0.95 if name in schema["required"] else 0.6):
                value[name] = near(child, rng)
        return value
    if schema["type"] == "array":
        return [near(schema["items"], rng) for _ in range(rng.randint(0, 3))]
    return rng.choice({"string": TEXTS, "null": [None]}.get(schema["type"], NUMBERS))


@pytest.mark.parametrize("form", CALLS)
def test_a_value_is_allowed_exactly_if_jsonschema_finds_it_valid(form):
    verdicts = []
    for seed in range(15):
        rng = random.Random(f"{form} {seed}")
        schema = random_schema(rng)
        held, validator = Held(form, schema), jsonschema.Draft202012Validator(schema)
        for attempt in range(8):
            value = near(schema, rng)
            verdicts.append(validator.is_valid(value))
            assert held.takes(value, attempt) == verdicts[-1], (schema, value)
    assert 0.2 < sum(verdicts) / len(verdicts) < 0.8


@pytest.mark.parametrize("form", ["json", "answer"])
@pytest.mark.parametrize(
    "city", [STRING, STRING | {"maxLength": 8}, STRING | {"pattern": "^Z"}, {"enum": ["Zürich 😀"]}]
)
def test_unicode_escapes(form, city):
    held = Held(form, record(city=city))
    read = held.read(r'{"city": "Z\u00fcrich \ud83d\ude00"}')
    assert json.loads(read) == {"city": "Zürich 😀"}
    for half in (r"\ud83d", r"\ude00", r"\ud83d\u0041"):
        assert held.read(rf'{{"city": "Z\u00fcrich {half}"}}') is None


@pytest.mark.parametrize("form", CALLS)
def test_arguments_come_in_any_order_but_once(form):
    held = Held(form, record(["path"], path=INTEGER, limit=INTEGER, offset=INTEGER))
    for count in range(4):
        for keys in itertools.product(["path", "limit", "offset"], repeat=count):
            valid = "path" in keys and len(set(keys)) == count
            assert held.takes(Pairs((key, 1) for key in keys)) == valid, keys


@pytest.mark.parametrize("form", ["gemma", "json"])
def test_a_missing_required_key_cannot_be_put_off_for_ever(form):
    held = Held(form, record(a=INTEGER) | {"additionalProperties": True})
    others = [(f"k{i}", i) for i in range(20)]
    assert held.takes(Pairs([*others[:7], ("a", 1), *others[7:]]))
    assert not held.takes(Pairs([*others[:8], ("a", 1)]))


def test_a_listed_key_cannot_return_as_an_additional_one():
    held = Held("json", record([], a=INTEGER) | {"additionalProperties": STRING})
    assert held.read('{"b": "x", "a": 1, "ab": "y"}')
    assert held.read(r'{"\u0061": "x"}') is None


@pytest.mark.parametrize("form", ["gemma", "json"])
@pytest.mark.parametrize(("count", "needed"), [(64, 0), (64, 30), (64, 64), (200, 3)])
def test_many_arguments(form, count, needed):
    names = [f"k{i}" for i in range(count)]
    held = Held(form, record(names[:needed], **dict.fromkeys(names, INTEGER)))
    pairs = [(name, 1) for name in reversed(names)]
    assert held.takes(Pairs(pairs))
    assert not held.takes(Pairs([("k63", 1), *pairs]))
    assert held.takes(Pairs(pairs[:-1])) == (not needed)


def test_required_keys_past_the_state_keep_their_order():
    names = [f"k{i}" for i in range(70)]
    held = Held("json", record(names, **dict.fromkeys([*names, "note"], INTEGER)))
    pairs = [(name, 1) for name in [*names[57:], "note", *reversed(names[:57])]]
    assert held.takes(Pairs(pairs))
    assert not held.takes(Pairs(pairs[:12] + pairs[13:]))
    assert not held.takes(Pairs([*pairs, ("k69", 1)]))


@pytest.mark.parametrize("form", ["gemma", "json"])
def test_the_grammar_grows_in_step_with_the_parameters(form):
    def size(count):
        tools = parse_tools([tool("f", record([], **{f"k{i:03}": STRING for i in range(count)}))])
        return len(chat_of(form).format.call_grammar(tools, several=True))

    assert size(64) - size(32) < 2.5 * (size(32) - size(16))


def test_a_strict_answer_keeps_the_order_of_its_required_keys():
    schema = record(["reasoning", "answer"], reasoning=STRING, note=STRING, answer=STRING)
    strict, loose = Held("answer", schema, strict=True), Held("answer", schema)
    for keys in itertools.permutations(schema["properties"]):
        value = dict.fromkeys(keys, "x")
        assert strict.takes(value) == (keys.index("reasoning") < keys.index("answer"))
        assert loose.takes(value)


@pytest.mark.parametrize("form", ["gemma", "json"])
@pytest.mark.parametrize(
    "bounds",
    [
        {"exclusiveMinimum": 0},
        {"minimum": 2.5e-05, "exclusiveMaximum": 1000},
        {"minimum": -300, "maximum": -0.001},
        {"exclusiveMinimum": -0.001, "maximum": 2.5e-05},
    ],
)
def test_a_bounded_number_may_have_an_exponent(form, bounds):
    schema = record(x={"type": "number"} | bounds)
    held, validator = Held(form, schema), jsonschema.Draft202012Validator(schema)
    sizes = ["1e-5", "2.5e-05", "2.6E-5", "1e-3", "9.9e-4", "3e2", "3.1e+2", "1e3", "1e-300", "7"]
    for number in [*sizes, *("-" + size for size in sizes)]:
        read = held.read(f"{{x:{number}}}" if form == "gemma" else f'{{"x": {number}}}')
        assert (read is not None) == validator.is_valid({"x": float(number)}), number


def random_pattern(rng, depth=0):
    """One that means the same to Python as to ECMAScript, on texts with no line end."""

    def piece():
        if depth < 2 and rng.random() < 0.3:
            opener = rng.choice(["(", "(?:", "(?=", "(?!"])
            return f"{opener}{random_pattern(rng, depth + 1)})" + rng.choice(["", "?"]) * (
                opener in ("(", "(?:")
            )
        atom = rng.choice(["a", "é", "😀", ".", "[^a]", "[a-é]", r"\u00e9", "(a|é.)", "^", "$"])
        return atom if atom in "^$" else atom + rng.choice(["", "", "*", "+?", "?", "{2}", "{1,2}"])

    branches = range(rng.choice([1, 1, 2]))
    return "|".join("".join(piece() for _ in range(rng.randint(1, 3))) for _ in branches)


@pytest.mark.parametrize("form", ["gemma", "json"])
def test_patterns_match_as_in_python(form):
    texts = ["".join(x) for n in range(4) for x in itertools.product("aé😀", repeat=n)]
    for seed in range(30):
        rng = random.Random(f"{form} {seed}")
        pattern = random_pattern(rng)
        if any(re.search(pattern, text) for text in texts):
            held = Held(form, record(a=STRING | {"pattern": pattern}), strict=True)
            for text in rng.sample(texts, 8):
                found = re.search(pattern, text) is not None
                assert held.takes({"a": text}, seed) == found, (pattern, text)


_DAY = (
    r"(?:(?:\d\d[2468][048]|\d\d[13579][26]|\d\d0[48]|[02468][048]00|[13579][26]00)-02-29|\d{4}-"
    r"(?:(?:0[13578]|1[02])-(?:0[1-9]|[12]\d|3[01])|(?:0[469]|11)-(?:0[1-9]|[12]\d|30)"
    r"|(?:02)-(?:0[1-9]|1\d|2[0-8])))"
)
_CLOCK = r"(?:[01]\d|2[0-3]):[0-5]\d(?::[0-5]\d(?:\.\d+)?)?"
# A format, its pattern, valid texts and invalid ones. Down to `starts_with`, zod 4.1 wrote them.
FORMATTED = [
    (
        "email",
        r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+"
        r"[A-Za-z]{2,}$",
        ["o'brien+x@mail.example.org"],
        [".a@example.org", "a..b@example.org", "a@example.c", "a%b@example.org"],
    ),
    (
        "uuid",
        r"^([0-9a-fA-F]{8}-[0-9a-fA-F]{4}-[1-8][0-9a-fA-F]{3}-[89abAB][0-9a-fA-F]{3}-[0-9a-fA-F]{12}"
        r"|00000000-0000-0000-0000-000000000000|ffffffff-ffff-ffff-ffff-ffffffffffff)$",
        ["123e4567-e89b-42d3-a456-426614174000"],
        ["123e4567-e89b-92d3-a456-426614174000"],
    ),
    ("date", f"^{_DAY}$", ["2024-02-29"], ["2023-02-29"]),
    ("date-time", f"^{_DAY}T(?:{_CLOCK}(?:Z))$", ["2024-01-31T09:30:00Z"], ["2024-01-31T09:30:00"]),
    ("time", f"^{_CLOCK}$", ["09:30", "09:30:15"], ["24:00"]),
    (
        "duration",
        r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?"
        r"(\d+([.,]\d+)?S)?)?)$",
        ["P2W", "P1Y2DT2H"],
        ["P", "P1DT", "P1Y2W"],
    ),
    (
        "hostname",
        r"^(?=.{1,253}\.?$)[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
        r"(?:\.[a-zA-Z0-9](?:[-0-9a-zA-Z]{0,61}[0-9a-zA-Z])?)*\.?$",
        ["a-b.example.org"],
        ["a-.example.org"],
    ),
    ("emoji", r"^(\p{Extended_Pictographic}|\p{Emoji_Component})+$", ["😀❤"], ["a"]),
    ("starts_with", "^id_.*", ["id_é"], ["xid_"]),
    ("duration", None, ["PT1H30S", "P1Y2D", "PT0.5S"], ["P", "PT", "P1DT", "P1H"]),
    ("date", "^2024", ["2024-05-01"], ["2025-05-01", "2024"]),
    (None, r"(?i)^(?P<word>[[:alpha:]]é\P{L})\z", ["aÉ1"], ["aéb", "éé1"]),
]


@pytest.mark.parametrize("form", ["gemma", "answer"])
@pytest.mark.parametrize(
    ("name", "pattern", "valid", "invalid"), FORMATTED, ids=lambda x: f"{x}"[:9]
)
def test_a_format_beside_a_pattern(form, name, pattern, valid, invalid):
    held = Held(form, record(a=STRING | {"format": name, "pattern": pattern}), strict=True)
    assert [text for text in valid + invalid if held.takes({"a": text}, 0)] == valid


def test_several_patterns_all_hold():
    parts = [{"pattern": "^a.*"}, {"pattern": r".*b\.$"}, {"pattern": "x"}]
    held = Held("json", record(a=STRING | {"format": "includes", "allOf": parts}), strict=True)
    assert [x for x in ("axb.", "ab.", "xab.", "axb") if held.takes({"a": x})] == ["axb."]
