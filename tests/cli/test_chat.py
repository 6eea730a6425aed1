import json
import os
import re
import select
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input
from prompt_toolkit.output import DummyOutput

from ailia_py.cli import line_editor
from ailia_py.cli.chat import pasted_paths
from ailia_py.cli.dropped_files import find_mentions, without_paths
from ailia_py.engine import Engine
from support import pictures
from support.tiny import tiny_gemma4, tiny_idefics3, tiny_llama


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("AILIA_PY_NO_HISTORY", raising=False)


@pytest.fixture
def replies(monkeypatch):
    """Each reply that the engine began: its prompt, its sampling and its other arguments."""
    calls, reply = [], Engine.reply

    def spy(self, prompt, sampling, **options):
        begun = reply(self, prompt, sampling, **options)
        text = self.model.tokenizer.decode([token for token in prompt.ids if token >= 0])
        calls.append({"prompt": prompt, "text": text, "sampling": sampling, **options})
        return begun

    monkeypatch.setattr(Engine, "reply", spy)
    return calls


@pytest.fixture
def picture(tmp_path):
    (path := tmp_path / "it's my shot (1).PNG").write_bytes(
        pictures.encode("PNG", pictures.noise(40, 40))
    )
    return path


def seeing(saying, *answers, tiny=None):
    tiny = tiny or tiny_idefics3()
    return *saying(*answers, tiny=tiny), "--mmproj", tiny.mmproj(), "--image-tokens", 4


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
    for cause in ("stopped", "gone.png", "no audio encoder", "cannot decode", "--cache-memory"):
        assert cause in outcome.err
    assert asked[-1] == [("user", "first"), ("assistant", "Par"), ("user", "image", "last")]


@given(
    st.text("ab 語'\"\\#%(~?.\u202f", min_size=1, max_size=6).map("f{}.png".format),
    st.sampled_from(["", "Is a/b in ", "What's this?", "One\n"]),
    st.sampled_from(["", " ", " isn't it", "?", "\ntwo"]),
)
def test_every_way_of_pasting_a_path_finds_it(tmp_path, name, before, after):
    (path := tmp_path / name).touch()
    escaped = "".join(c if c.isalnum() or c in "/." else f"\\{c}" for c in str(path))
    for pasted in (str(path), shlex.quote(str(path)), escaped, path.as_uri()):
        assert pasted_paths(pasted) == [str(path)]
        [mention] = find_mentions(text := before + pasted + after)
        assert mention.path == str(path)
        assert without_paths(text, [mention]).split() == f"{before} {after}".split()
    assert pasted_paths(both := f"{escaped} {shlex.quote(str(path))}") == [str(path)] * 2
    assert [mention.path for mention in find_mentions(both)] == [str(path)] * 2


def test_a_dropped_file_is_attached(cli, saying, asked, picture):
    soundfile.write("a.wav", np.zeros(1600), 16000)
    shutil.copy(picture, "b.png")
    quoted = shlex.quote(str(picture))
    typed = [f"{quoted} ", "What?", f"Does ./a.wav fit {picture.as_uri()}", "And b.png?"]
    typed.append(code := 'a = open("./b.png")')
    outcome = cli(*seeing(saying, *"1234", tiny=tiny_gemma4()), typed=typed)
    assert [history[-1][1:] for history in asked] == [
        ("image", "What?"),
        ("image", "Does fit", "audio"),
        ("image", "And b.png?"),
        ("image", code),
    ]
    assert outcome.err.count(f"Attached {picture}\n") == 2


def test_a_path_that_cannot_be_attached_is_never_silent(cli, saying, asked, picture):
    Path("bad.png").write_text("no picture")
    sent = [
        "See ./gone.png",
        "See https://example.invalid/a.jpg",
        "/usr/lib has x.png",
        f" {picture}",
    ]
    typed = ["./gone.png", f"{picture} ./bad.png Compare", *sent, f'"""{picture}"""']
    outcome = cli(*seeing(saying, *"12345"), typed=typed)
    assert asked[-1][::2] == [("user", text.strip()) for text in (*sent, str(picture))]
    assert outcome.err.count("gets only that name") == outcome.err.count("error: ") == 2

    outcome = cli(*saying("1"), typed=[str(picture), f"Why is {picture} large?"])
    assert asked[-1] == [("user", f"Why is {picture} large?")]
    assert outcome.err.count("--mmproj") == 2 and outcome.out == "1\n"


@pytest.mark.parametrize("limit", [("-c", 200), ("--cache-memory", "100KiB")])
def test_a_full_context_drops_the_oldest_turns(cli, saying, replies, limit):
    questions = [f"q{number:02}" for number in range(24)]
    typed = [*questions, "語" * 400, "q24", "/save all"]
    outcome = cli(*saying(*["Yes"] * 25), *limit, "--system", "Be kind", typed=typed)
    assert outcome.out == "Yes\n" * 25 and outcome.err.count("error: ") == 1
    shown = [[int(n) for n in re.findall(r"q(\d\d)", reply["text"])] for reply in replies]
    assert all(turns == list(range(turns[0], n + 1)) for n, turns in enumerate(shown))
    assert all(len(turns) > 1 for turns in shown[1:])
    assert all("Be kind" in reply["text"] for reply in replies)
    said = [int(count) for count in re.findall(r"are dropped: (\d+) of", outcome.err)]
    assert said == sorted({turns[0] for turns in shown} - {0}) and 0 < len(said) < 12
    assert len(json.loads(Path("all.json").read_text())["messages"]) == 50


def test_retry_makes_room_for_an_answer_that_was_cut_off(cli, replies):
    endless = "--frequency-penalty=-100", "-c", 120, "--max-tokens", 2
    typed = ["first " * 8, "/set max_tokens none", "second", "/retry"]
    outcome = cli("run", "-m", tiny_llama().gguf(), *endless, typed=typed)
    assert ["first" in reply["text"] for reply in replies] == [True, True, False]
    assert outcome.err.count("/retry drops older turns") == 1


def test_retry_replaces_the_answer_once_a_new_one_begins(cli, saying, asked, replies):
    stopped = [KeyboardInterrupt()]
    typed = ["/retry", "a", "/retry", "/retry", "b", "/retry", "c"]
    outcome = cli(*saying("1", "2", stopped, stopped, "3", "4"), typed=typed)
    assert [text for _, text in asked[-1]] == ["a", "2", "b", "3", "c"]
    seeds = [reply["sampling"].seed for reply in replies]
    assert seeds[0] == seeds[-1] == 1234 and len(set(seeds)) == 4
    assert f"seed {seeds[1]}" in outcome.err and "no question" in outcome.err


def test_a_base_model_retries_its_text(cli, base_model, replies):
    cli("run", "-m", base_model, "--max-tokens", 2, typed=[" Once ", "/retry"])
    assert [reply["text"] for reply in replies] == [" Once "] * 2


def test_set_takes_our_names_and_ollamas(cli, saying, replies):
    good = ["temperature 0.8", "parameter repeat_penalty 1.1", "--top-k=5", "seed -1"]
    good += ["parameter num_predict 9", r'stop "a b" \n', "think"]
    bad = ["temperature hot", "temperature nan", "top_p 2", "top_k 1.5", "max_tokens 0", "stop 'a"]
    bad += ["colour red", "colour", "parameter num_ctx 99", "format {", "thinking perhaps"]
    outcome = cli(*saying("1"), typed=[*(f"/set {text}" for text in good + bad), "a", "/show"])
    [reply], sampling = replies, replies[0]["sampling"]
    assert (sampling.temperature, sampling.repetition_penalty, sampling.top_k) == (0.8, 1.1, 5)
    assert (sampling.seed, sampling.top_p, reply["prompt"].thinking) == (None, 0.9, True)
    assert (reply["max_tokens"], reply["stop"]) == (9, ("a b", "\n"))
    assert outcome.err.count("error: ") == len(bad)
    assert re.search(r"(?s)turns +1\n.*temperature +0.8\n", outcome.err)


def test_blocks_and_the_system_prompt(cli, saying, asked):
    typed = ['/set system """Be', 'kind"""', "/system", '"""', "/clear \\", "", "  b", '""" ']
    typed += ['"""Doc.""" is a docstring', '/system ""', '"""/exit"""']
    outcome = cli(*saying(*"123"), typed=typed)
    assert "Be\nkind\n" in outcome.err
    assert asked[0] == [("system", "Be\nkind"), ("user", "/clear \\\n\n  b")]
    assert [text for _, text in asked[2][2:]] == ['"""Doc.""" is a docstring', "2", "/exit"]
    assert asked[2][0][0] == "user"


def test_a_loaded_chat_goes_on_as_if_it_had_never_ended(cli, saying, replies, picture):
    soundfile.write("a.wav", np.zeros(1600), 16000)
    thought = "<|channel>thought\nHmm<channel|>語"
    typed = ["/set think", "/set stop x", "/system Be kind", f"{picture} ./a.wav What?"]
    typed += ["/save 'my chat'", "/save my chat", "More"]
    assert "error" not in cli(*seeing(saying, thought, "2", tiny=tiny_gemma4()), typed=typed).err
    picture.unlink()
    text = Path("my chat.json").read_text("utf-8")
    Path("my chat.json").write_text(text, "utf-8-sig", newline="\r\n")
    cli(*seeing(saying, "2", tiny=tiny_gemma4()), typed=["/load my chat", "More"])
    assert replies[2] == replies[1] and len(replies[2]["prompt"].media) == 2
    assert json.loads(text)["messages"][1]["reasoning_content"] == "Hmm"


VERSION_1 = {
    "format": "ailia-py chat",
    "version": 1,
    "system": "Be kind",
    "settings": {"temperature": 0.7, "seed": None, "stop": ["x"]},
    "messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "1"}],
}


def test_a_bad_file_changes_nothing_and_is_not_overwritten(cli, saying, asked, replies, picture):
    linked = {"role": "user", "content": [{"type": "image", "file_path": str(picture)}]}
    changes = [
        {"version": 2},
        {"format": "other"},
        {"settings": {"top_k": "5"}},
        {"messages": VERSION_1["messages"][:1]},
        {"messages": [linked, VERSION_1["messages"][1]]},
    ]
    bad = [json.dumps(VERSION_1 | {"system": "No"} | change) for change in changes] + ["{", "[]"]
    for name, text in [*enumerate(bad), ("good", json.dumps(VERSION_1))]:
        Path(f"{name}.json").write_text(text)
    Path("folder.json").mkdir()
    wrong = [f"/load {name}" for name in (*range(len(bad)), "gone", "folder", "", "a" * 999)]
    wrong += [f"/save {name}" for name in (0, 1, 5, 6, "folder", "", "/", "0.json/a", "a\0")]
    outcome = cli(*saying("2"), typed=["/load good", *wrong, "b"])
    assert outcome.err.count("error: ") == len(wrong) and "format version 2" in outcome.err
    assert [text for _, text in asked[0]] == ["Be kind", "a", "1", "b"]
    assert replies[0]["sampling"].temperature == 0.7
    assert [Path(f"{name}.json").read_text() for name in range(len(bad))] == bad


def test_saved_turns_are_lost_only_to_a_repeated_save(cli, saying):
    def saved_after(*typed):
        Path("trip.json").write_text(json.dumps(VERSION_1))
        cli(*saying("2", "3"), typed=typed)
        return [entry["content"] for entry in json.loads(Path("trip.json").read_text())["messages"]]

    assert saved_after("/save trip", "b", "/save trip") == ["a", "1"]
    assert saved_after("b", "/save trip", "/save trip") == ["b", "2"]
    assert saved_after("/load trip", "/retry", "b", "/save trip") == ["a", "2", "b", "3"]


def test_a_command_with_words_that_it_would_drop_does_nothing(cli, saying, asked):
    wrong = ["/undo 2", "/clear that up", "/retry in French", "/exit codes in bash?"]
    outcome = cli(*saying("1", "2"), typed=["a", *wrong, "/help set", "b"])
    assert outcome.err.count("takes nothing after it") == len(wrong)
    assert [text for _, text in asked[-1]] == ["a", "1", "b"]


@pytest.fixture
def edit(monkeypatch):
    """The messages that a new editor reads from these keys."""

    def read(*keys):
        for stream in ("stdin", "stdout"):
            monkeypatch.setattr(f"sys.{stream}.isatty", lambda: True)
        monkeypatch.setattr(line_editor, "create_output", lambda stream: DummyOutput())
        with create_pipe_input() as pipe, create_app_session(pipe):
            editor, texts = line_editor.LineEditor(), []
            for typed in keys:
                pipe.send_text(typed)
                texts.append(editor.read().text)
            return texts

    return read


def test_the_history_has_whole_messages_and_outlasts_a_run(edit, monkeypatch):
    paste = "\x1b[200~a\\\r\nb\x1b[201~\r"
    assert edit('"""語\r\ttwo"""\r', paste) == ["語\n\ttwo", "a\\\nb"]
    monkeypatch.setenv("AILIA_PY_NO_HISTORY", "1")
    edit("secret\r")
    assert list(line_editor.LineEditor().history.load_history_strings()) == [
        "a\\\nb",
        '"""語\n\ttwo"""',
    ]
    if os.name == "posix":
        assert Path("state/ailia-py/history").stat().st_mode & 0o077 == 0


def test_the_history_is_bounded_and_may_be_unwritable(edit, monkeypatch, capsys):
    monkeypatch.setattr(line_editor, "_HISTORY_BYTES", 100)
    history = line_editor.LineEditor().history
    for number in range(50):
        history.remember(f"message\n{number}")
    kept = list(history.load_history_strings())
    assert 1 < len(kept) < 8 and kept == [f"message\n{49 - age}" for age in range(len(kept))]
    monkeypatch.setenv("XDG_STATE_HOME", str(history.path))
    assert edit("a\r", "b\r") == ["a", "b"]
    assert capsys.readouterr().err.count("not kept") == 1


EDITING = b"\x1b[?2004h"  # the editor asks the terminal to mark pastes


@pytest.mark.slow
def test_a_chat_in_a_real_terminal():
    pty = pytest.importorskip("pty")
    line_editor.LineEditor().history.remember("From an earlier run")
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
        read_until(lambda seen: EDITING in seen)
        os.write(ours, b"\x1b[A\r")  # the up arrow
        read_until(lambda seen: len(seen.partition(b"\x1b[?2004l")[2]) > 60)
        os.write(ours, b"\x03")
        read_until(lambda seen: EDITING in seen.partition(b"(stopped")[2])
        os.write(ours, b"/undo\n")
        read_until(lambda seen: EDITING in seen.partition(b"Forgot the last")[2])
        os.write(ours, b"\x04")
        assert process.wait(120) == 0
    finally:
        process.kill()
        os.close(ours)
