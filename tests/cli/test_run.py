import json
import os
import select
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given
from hypothesis import strategies as st

from ailia_loaders.gguf.file import GGUFFile
from ailia_loaders.tokenizer import Tokenizer
from ailia_py.cli.chat import pasted_paths
from ailia_py.engine import Engine
from support import pictures
from support.assistant import tiny_assistant
from support.rewrite import rewrite
from support.scripted import script
from support.tiny import tiny_gemma4, tiny_idefics3, tiny_llama

SHAPES = Path(__file__).parents[2] / "examples" / "shapes.png"


@pytest.fixture
def asked(monkeypatch):
    """Each history that reached the engine, as (role, text or kind of media, ...) tuples."""
    histories, prompt = [], Engine.prompt

    def spy(self, messages, **options):
        histories.append([(m.role, *(getattr(p, "kind", p) for p in m.parts)) for m in messages])
        return prompt(self, messages, **options)

    monkeypatch.setattr(Engine, "prompt", spy)
    return histories


@pytest.fixture
def saying(monkeypatch):
    """The start of a command line whose model gives these replies."""

    def start(*replies, tiny=None):
        path = (tiny or tiny_llama()).gguf()
        script(monkeypatch, Tokenizer(GGUFFile(path).metadata), *replies)
        return "run", "-m", path

    return start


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


def test_a_chat_remembers_and_obeys(cli, saying, asked):
    typed = ["a", "b\\", "c", "/undo", "", "/system Be kind", "/what", " /tmp is full", "/clear"]
    outcome = cli(*saying("1", "2", "3", "4"), typed=[*typed, "/usr/bin?", "/exit", "unread"])
    assert (outcome.status, outcome.out) == (0, "1\n2\n3\n4\n")
    first = [("user", "a"), ("assistant", "1")]
    assert asked[1:] == [
        [*first, ("user", "b\nc")],
        [("system", "Be kind"), *first, ("user", "/tmp is full")],
        [("system", "Be kind"), ("user", "/usr/bin?")],
    ]
    assert "/what is no command" in outcome.err and "cached" in outcome.err


def test_a_chat_survives_ctrl_c_bad_media_and_a_full_context(cli, saying, asked, tmp_path):
    whole = pictures.encode("PNG", pictures.noise(40, 40))
    (tmp_path / "cut.png").write_bytes(whole[: len(whole) // 2])
    (tmp_path / "my shot.png").write_bytes(whole)
    soundfile.write(tmp_path / "a.wav", np.zeros(1600), 16000)
    typed = [
        "first",
        "/image gone.png",
        f"/audio {tmp_path}/a.wav",
        f"/image {tmp_path}/cut.png",
        "about the damaged picture",
        "語" * 300,
        f"/image {tmp_path}/my\\ shot.png ",
        "last",
    ]
    tiny = tiny_idefics3()
    options = "--mmproj", tiny.mmproj(), "--image-tokens", 4, "--n-ctx", 300
    outcome = cli(*saying(["Par", KeyboardInterrupt()], "Done", tiny=tiny), *options, typed=typed)
    assert (outcome.status, outcome.out) == (0, "Par\nDone\n")
    for cause in ("stopped", "gone.png", "no audio encoder", "cannot decode", "/clear"):
        assert cause in outcome.err
    assert asked[-1] == [("user", "first"), ("assistant", "Par"), ("user", "image", "last")]


@given(st.text("ab 語'\"\\#%(~", min_size=1, max_size=6).map("f{}.png".format))
def test_every_way_of_pasting_a_path_finds_it(tmp_path, name):
    (path := tmp_path / name).touch()
    escaped = "".join(c if c.isalnum() or c in "/." else f"\\{c}" for c in str(path))
    for pasted in (str(path), shlex.quote(str(path)), escaped, path.as_uri()):
        assert pasted_paths(pasted) == [str(path)]
    assert pasted_paths(f"{escaped} {shlex.quote(str(path))}") == [str(path)] * 2


def test_a_chat_in_a_real_terminal():
    pty = pytest.importorskip("pty")
    ours, theirs = pty.openpty()
    take_terminal = (
        "import os, signal, sys; os.login_tty(0);"
        "signal.signal(signal.SIGINT, signal.SIG_DFL);"  # a background job inherits it ignored
        "os.execv(sys.executable, sys.argv[1:])"
    )
    endless = "--frequency-penalty=-100"  # the first token repeats, and no stop token can win
    arguments = "-m", "ailia_py", "run", "-m", tiny_llama().gguf(), endless
    command = [sys.executable, "-c", take_terminal, sys.executable, *arguments]
    process = subprocess.Popen(command, stdin=theirs)
    os.close(theirs)

    def read_until(is_done):
        seen = b""
        while not is_done(seen):
            assert select.select([ours], [], [], 120)[0], seen
            seen += os.read(ours, 4096)
        return seen

    try:
        read_until(lambda seen: b"> " in seen)
        os.write(ours, b"Hello\n")
        read_until(lambda seen: len(seen) > 60)
        os.write(ours, b"\x03")
        read_until(lambda seen: b"> " in seen.partition(b"(stopped")[2])
        os.write(ours, b"/undo\n")
        read_until(lambda seen: b"> " in seen.partition(b"Forgot the last")[2])
        os.write(ours, b"\x04")
        assert process.wait(120) == 0
    finally:
        process.kill()
        os.close(ours)


def test_smollm_knows_the_capital_of_france(cli, smollm):
    assert "Paris" in cli("run", "-m", smollm, "What is the capital of France?").out


def describe(cli, smolvlm, image):
    """In all tiles: with one, two answers are tied, and the processor's rounding picks."""
    model, projector = smolvlm
    options = "--image", image, "--temperature", 0, "--max-tokens", 200
    answer = cli("run", "-m", model, "--mmproj", projector, *options, "Describe this image.").out
    assert all(word in answer.lower() for word in ("red", "circle", "blue", "square")), answer


def test_smolvlm_names_the_shapes(cli, smolvlm):
    describe(cli, smolvlm, SHAPES)


@pytest.mark.slow
@pytest.mark.parametrize("format", pictures.FORMATS)
def test_smolvlm_names_the_shapes_in_every_format(cli, smolvlm, tmp_path, format):
    (path := tmp_path / f"picture.{format}").write_bytes(pictures.encode(format))
    describe(cli, smolvlm, path)


@pytest.fixture
def base_model(tmp_path):
    return rewrite(tiny_llama().gguf(), tmp_path / "base.gguf", {"tokenizer.chat_template": None})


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
