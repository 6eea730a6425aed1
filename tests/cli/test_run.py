import json
import os
from pathlib import Path

import jsonschema
import numpy as np
import pytest
import soundfile
import torch

from ailia_py.cli import execute
from support import pictures
from support.assistant import tiny_assistant
from support.tiny import tiny_gemma4, tiny_llama

SHAPES = Path(__file__).parents[2] / "examples" / "shapes.png"


def test_stdout_has_the_answer_as_written_and_nothing_else(cli, saying, asked):
    answer = "[bold]日本語[/x] :smile: " + "long " * 20 + "end"
    outcome = cli(*saying(answer), "--system", "Be brief.", "Say", "[/it]")
    assert (outcome.status, outcome.out) == (0, answer + "\n")
    assert outcome.err.count("tokens/s") == 2
    assert asked == [[("system", "Be brief."), ("user", "Say [/it]")]]


def test_thinking_goes_to_stderr(cli, saying):
    reply = "<|channel>thought\nHmm [/b]<channel|>Yes."
    outcome = cli(*saying(reply, tiny=tiny_gemma4()), "--thinking", "Well?")
    assert outcome.out == "Yes.\n"
    assert outcome.err.startswith("Thinking: Hmm [/b]\n")


@pytest.mark.parametrize(
    ("words", "stdin", "text"),
    [
        ([], b"one\ntwo\n", "one\ntwo"),
        ([], "one\r\ntwo\r\n".encode("utf-16"), "one\ntwo"),
        (["Sum up:", "-"], b"\xef\xbb\xbf  code\n", "Sum up:\n\n  code"),
        (["only", "this"], b"unread", "only this"),
    ],
)
def test_a_piped_prompt(cli, saying, asked, words, stdin, text):
    assert cli(*saying("Ok"), *words, stdin=stdin).status == 0
    assert asked == [[("user", text)]]


def test_images_go_before_the_text_and_audio_after(cli, saying, asked, tmp_path):
    soundfile.write(tmp_path / "a.wav", np.zeros(1600), 16000)
    tiny = tiny_gemma4()
    media = "--audio", tmp_path / "a.wav", "--image", SHAPES, "--image", SHAPES
    options = "--mmproj", tiny.mmproj(), "--image-tokens", 4
    assert cli(*saying("Ok", tiny=tiny), *options, *media, "What?").out == "Ok\n"
    assert asked == [[("user", "image", "image", "What?", "audio")]]


@pytest.mark.parametrize("terminal", [False, True])
def test_only_a_terminal_sees_the_encoders_progress(cli, saying, monkeypatch, terminal):
    monkeypatch.setenv("FORCE_COLOR", "1")  # which does not make a terminal of a file
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("sys.stderr.isatty", lambda: terminal)
    tiny = tiny_gemma4()
    options = "--mmproj", tiny.mmproj(), "--image-tokens", 4
    outcome = cli(*saying("Ok", tiny=tiny), *options, "--image", SHAPES, "What?")
    assert outcome.out == "Ok\n"
    assert ("Encoding media" in outcome.err) == ("100%" in outcome.err) == terminal
    assert "Encoding media" not in cli(*saying("Ok", tiny=tiny), *options, "Hi").err


def test_bad_input_is_reported_before_the_model_loads(cli):
    assert "gone.png" in cli("run", "-m", "absent.gguf", "--image", "gone.png", "Hi").complaint
    assert "gone.wav" in cli("run", "-m", "absent.gguf", "--audio", "gone.wav", "Hi").complaint
    assert "empty" in cli("run", "-m", "absent.gguf", stdin=b" \n").complaint
    assert "UTF-8" in cli("run", "-m", "absent.gguf", stdin=b"caf\xe9").complaint


def test_a_wrong_instruction_set_lists_the_right_ones(cli, saying, monkeypatch):
    command = saying()
    monkeypatch.setenv("AILIA_PY_ISA", "avx3")
    complaint = cli(*command, "Hi").complaint
    assert "AILIA_PY_ISA is 'avx3'" in complaint and "portable" in complaint


def test_media_without_a_projector(cli, saying):
    assert "--mmproj" in cli(*saying(), "--image", SHAPES, "Hi").complaint


def test_limits_on_the_answer(cli, saying):
    outcome = cli(*saying("語" * 20), "--max-tokens", 6, "Hi")
    assert (outcome.status, outcome.out) == (0, "語語\n")
    assert "stopped by --max-tokens" in outcome.err
    outcome = cli(*saying("語" * 40), "--n-ctx", 40, "Hi")
    assert outcome.status == 1 and outcome.out.startswith("語")
    assert "cut off" in outcome.err.splitlines()[-1]


def test_stop_strings_end_the_answer(cli, saying):
    outcome = cli(*saying("one, two. three"), "--stop", "three", "--stop", ". ", "Count")
    assert (outcome.status, outcome.out) == (0, "one, two\n")


def test_an_assistant_drafts_and_changes_no_greedy_answer(cli):
    command = "run", "-m", tiny_gemma4().gguf(), "--weights", "float32", "--temperature", 0
    alone = cli(*command, "--max-tokens", 8, "Hi")
    assisted = cli(*command, "--max-tokens", 8, "--mtp", tiny_assistant()[1], "Hi")
    assert assisted.out == alone.out != "" and "of drafts kept" in assisted.err


def test_ctrl_c_ends_a_single_answer(cli, saying):
    outcome = cli(*saying(["So far", KeyboardInterrupt()]), "Hi")
    assert outcome == (130, "So far\n", "ailia-py: interrupted\n")


@pytest.mark.parametrize("flag", ["-c", "--ctx-size", "--n-ctx"])
def test_the_contexts_size_has_its_usual_names(cli, saying, flag):
    assert "a context of 20 " in cli(*saying(), flag, 20, "語" * 20).complaint
    assert "Invalid value" in cli("eval", "-m", "x", flag, -1).complaint


@pytest.mark.parametrize("kind", ["pipe", "file", "empty file", "null"])
def test_input_beside_a_prompt_is_named_and_left_unread(
    saying, monkeypatch, capsys, tmp_path, kind
):
    data = b"next line\n" if kind in ("pipe", "file") else b""
    (source := tmp_path / "in").write_bytes(data)
    if kind == "pipe":
        source, writer = os.pipe()
        os.write(writer, data)
        os.close(writer)
    with open(os.devnull if kind == "null" else source) as stdin:  # noqa: PTH123
        monkeypatch.setattr("sys.stdin", stdin)
        assert execute([*map(str, saying("Ok")), "Hi"]) == 0
        assert stdin.read() == data.decode()
    assert ("Add - to the prompt" in capsys.readouterr().err) == bool(data)


def test_a_pictures_path_in_a_single_prompt_stays_text(cli, saying, asked):
    assert "--image gives the file" in cli(*saying("Ok"), f"Describe {SHAPES}").err
    assert asked == [[("user", f"Describe {SHAPES}")]]


SCHEMA = {
    "type": "object",
    "properties": {"sure": {"type": "boolean"}, "city": {"enum": ["Paris", "東京"]}},
    "required": ["sure", "city"],
}


@pytest.mark.parametrize("form", ["inline", "file", "wrapped", "wrapped twice", "base model"])
def test_an_answer_fits_the_json_schema(cli, base_model, tmp_path, form):
    wrapped = {"name": "a", "schema": SCHEMA}
    forms = {"wrapped": wrapped, "wrapped twice": {"type": "json_schema", "json_schema": wrapped}}
    schema = json.dumps(forms.get(form, SCHEMA), indent=1)
    if form == "file":
        (tmp_path / "a b.json").write_text(schema, "utf-8-sig", newline="\r\n")
        schema = tmp_path / "a b.json"
    model = base_model if form == "base model" else tiny_llama().gguf()
    outcome = cli("run", "-m", model, "--json-schema", schema, "Hi")
    assert outcome.status == 0 and "not enforced" not in outcome.err
    jsonschema.validate(json.loads(outcome.out), SCHEMA)


def test_json_that_may_be_wrong_is_never_silent(cli):
    start = "run", "-m", tiny_llama().gguf(), "Hi", "--max-tokens", 1, "-j"
    outcome = cli(*start, "{}")
    assert outcome.status == 1 and "cut off by --max-tokens" in outcome.err
    assert "any JSON fits" not in outcome.err
    assert "any JSON fits" in cli(*start, '{"name": "string", "age": "number"}').err
    assert "'uniqueItems' cannot" in cli(*start, '{"type": "array", "uniqueItems": true}').err
    for schema, cause in ("{a}", "not valid JSON"), ("[]", "object"), ("gone.json", "cannot read"):
        assert cause in cli("run", "-m", "absent.gguf", "-j", schema, "Hi").complaint


def test_smollm_knows_the_capital_of_france(cli, smollm):
    assert "Paris" in cli("run", "-m", smollm, "What is the capital of France?").out


def describe(cli, smolvlm, image):
    """In all tiles: with one, two answers are tied, and the processor's rounding picks."""
    model, projector = smolvlm
    options = "--image", image, "--temperature", 0, "--max-tokens", 200
    answer = cli("run", "-m", model, "--mmproj", projector, *options, "Describe this image.").out
    assert all(word in answer.lower() for word in ("red", "circle", "blue", "square")), answer


@pytest.mark.slow  # the tutorial's test shows it one tile
def test_smolvlm_names_the_shapes(cli, smolvlm):
    describe(cli, smolvlm, SHAPES)


@pytest.mark.slow
@pytest.mark.parametrize("format", pictures.FORMATS)
def test_smolvlm_names_the_shapes_in_every_format(cli, smolvlm, tmp_path, format):
    (path := tmp_path / f"picture.{format}").write_bytes(pictures.encode(format))
    describe(cli, smolvlm, path)


def test_a_model_with_no_template_continues_the_text(cli, base_model):
    tiny, text = tiny_llama(), "  The capital\nof France is "
    ids = torch.tensor([tiny.tokenizer.encode(text).ids])
    continued = tiny.reference.generate(ids, max_new_tokens=6, do_sample=False)[0, ids.shape[1] :]
    expected = tiny.tokenizer.decode(continued.tolist()).rstrip("\ufffd")  # half a character
    start = "run", "-m", base_model, "--weights", "float32", "--temperature", 0, "--max-tokens", 6
    outcome = cli(*start, text)
    assert (outcome.status, outcome.out) == (0, expected + "\n")
    assert "no chat template" in outcome.err
    assert cli(*start, stdin=f"{text}\r\n".encode()).out == outcome.out


def test_a_system_prompt_needs_a_template(cli, base_model):
    assert "--chat-template" in cli("run", "-m", base_model, "--system", "Be brief.", "A").complaint


def test_a_template_in_a_checkpoints_json_file(cli, base_model, tmp_path):
    source = '{% for m in messages %}"{{ m["content"] }}"\n{% endfor %}'
    (path := tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": source}))
    start = "run", "-m", base_model, "--weights", "float32", "--temperature", 0, "--max-tokens", 6
    outcome = cli(*start, "--chat-template", path, "Hi")
    assert (outcome.status, outcome.out) == (0, cli(*start, '"Hi"\n').out)


@pytest.mark.parametrize("text", ["", "[INST] {prompt} [/INST]", '{"chat_template": ["messages"]}'])
def test_a_file_that_is_no_template_is_refused(cli, base_model, tmp_path, text):
    (path := tmp_path / "template").write_text(text)
    outcome = cli("run", "-m", base_model, "--chat-template", path, "Hi")
    assert "neither a Jinja template" in outcome.complaint
