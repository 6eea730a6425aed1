import json
import os
import shutil
from pathlib import Path

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion

from ailia_loaders.gguf.file import GGUFFile
from ailia_py import Engine, load_model
from ailia_py.batch import Batch, lines
from ailia_py.cli import execute
from support.chat import user
from support.serving import program, serving, wait_until
from support.tiny import tiny_gemma4, tiny_llama

IN, OUT = Path("in.jsonl"), Path("out.jsonl")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run(model_options):
    def run(*texts, status=0, output=OUT, options=()):
        if texts:
            IN.write_text("".join(text + "\n" for text in texts), "utf-8", "surrogateescape")
        assert execute(["batch", *model_options, *options, str(IN), str(output)]) == status
        return None if status else [json.loads(line) for line in output.read_bytes().splitlines()]

    return run


def answers(results):
    found = {result["custom_id"]: result["response"]["body"]["choices"] for result in results}
    assert len(found) == len(results)
    return found


def test_results_are_the_servers_responses(run, request_line, capsys):
    texts = [request_line(number, max_tokens=3 + number) for number in range(12)]
    text = {"custom_id": 7, "url": "/v1/completions", "body": {"prompt": "A", "stream": True}}
    results = {result["custom_id"]: result for result in run(*texts, json.dumps(text))}
    assert "13 answered, 0 failed" in capsys.readouterr().err
    Completion.model_validate(results[7]["response"]["body"])
    with serving(Engine(load_model(tiny_llama().gguf(), "cpu", "float32"), threads=1)) as site:
        for entry in map(json.loads, texts):
            result = results[entry["custom_id"]]
            assert (result["error"], result["response"]["status_code"]) == (None, 200)
            body = ChatCompletion.model_validate(result["response"]["body"])
            alone = site.client.chat.completions.create(**entry["body"], temperature=0)
            assert body.choices == alone.choices


def test_each_bad_line_gets_an_error_line(run, request_line, monkeypatch, capsys):
    monkeypatch.setattr(lines, "_MAX_LENGTH", 500)
    cases = [
        ('{"custom_id": "a", ', None, "not valid JSON"),
        ('{"custom_id": "a", ', None, "not valid JSON"),
        ("[]", None, "one object"),
        ('{"custom_id": "caf\udce9"}', None, "UTF-8"),
        ('{"body": {}}', None, "custom_id"),
        (request_line(0), None, "already used on line 1"),
        (request_line(1, user="x" * 2000), None, "longer than 500"),
        (request_line(2).replace("POST", "GET"), "r2", "POST"),
        (request_line(3).replace("chat/completions", "embeddings"), "r3", "url"),
        (request_line(4, n=0), "r4", "n: "),
        ('{"custom_id": "b"}', "b", "the body"),
    ]
    results = run(request_line(0), *(text for text, _, _ in cases), request_line(9))
    failed = {result["error"]["line"]: result for result in results if result["error"]}
    for number, (_, custom_id, words) in enumerate(cases, 2):
        assert failed[number]["custom_id"] == custom_id
        assert words in failed[number]["error"]["message"]
    assert failed[11]["response"]["body"]["error"]["param"] == "n"
    assert answers([result for result in results if not result["error"]]).keys() == {"r0", "r9"}
    assert run() == results
    assert capsys.readouterr().err.count("2 answered, 11 failed") == 2


@pytest.mark.parametrize(
    ("layout", "encoding"),
    [
        ("{}\r\n{}\r\n", "utf-8-sig"),
        ("\n {} \n\t\n\n{}", "utf-8"),
        ("{}\r{}\r", "utf-8"),
        ("{}\r\n{}\r\n", "utf-16"),
        ("{}\n\ufeff{}\n", "utf-8-sig"),  # two files, joined
    ],
)
def test_input_as_people_save_it(run, request_line, layout, encoding):
    texts = request_line(0), request_line("\u2028\x85")
    clean = run(*texts)
    IN.write_bytes(layout.format(*texts).encode(encoding))
    assert answers(run(output=Path("other.jsonl"))) == answers(clean)
    assert run() == clean  # and it is still the same job


@pytest.mark.slow
def test_a_killed_job_resumes(run, request_line, model_options):
    IN.write_text("\n".join(request_line(i, max_tokens=12) for i in range(120)), "utf-8")
    with program("batch", *model_options, "--parallel", 1, IN, OUT) as process:
        wait_until(lambda: OUT.exists() and OUT.read_bytes().count(b"\n") >= 3)
        process.kill()
    before = OUT.read_bytes()
    assert before.count(b"\n") < 120
    resumed = answers(run())
    assert OUT.read_bytes().startswith(before[: before.rindex(b"\n")])
    assert resumed == answers(run(output=Path("unbroken.jsonl")))
    assert len(resumed) == 120


@pytest.mark.parametrize("kept", [1, 30, -2, -1])
def test_a_last_line_cut_anywhere(run, request_line, kept):
    whole = run(request_line(0), request_line(1), request_line(2))
    first, second, _ = OUT.read_bytes().splitlines(keepends=True)
    OUT.write_bytes(first + second[:kept])
    resumed = run()
    assert answers(resumed) == answers(whole)
    assert resumed[0] == whole[0]


def test_added_lines_are_answered_and_the_rest_kept(run, request_line):
    before = run(request_line(0))
    assert run(request_line(1), request_line(0))[:-1] == before


def test_another_jobs_output_is_left_alone(run, request_line, capsys):
    run(request_line(0))
    ours = OUT.read_bytes()
    unhashed = ours.replace(b"system_fingerprint", b"unknown")
    for content, line, words in [
        (ours + b'{"id"', request_line(0, seed=1), "answers no line of in.jsonl"),
        (ours * 2, request_line(0), "repeats one"),
        (unhashed.replace(b"model-F32", b"other"), request_line(0), "answered by other"),
        (b"my notes", request_line(0), "not a batch result"),
    ]:
        OUT.write_bytes(content)
        run(line, status=1)
        assert words in capsys.readouterr().err
        assert OUT.read_bytes() == content
    run(status=1, output=IN)
    assert IN.read_text("utf-8") == request_line(0) + "\n"


def test_two_jobs_cannot_share_an_output(run, request_line, capsys):
    IN.write_text(request_line(0), "utf-8")
    with Batch(IN, OUT, "model-F32"):
        run(status=1)
    assert "another job is writing" in capsys.readouterr().err


def test_files_that_cannot_be_used_are_named(run, request_line, capsys):
    run(status=1)
    assert "cannot read in.jsonl" in capsys.readouterr().err
    run(" ", status=1)
    assert "has no requests" in capsys.readouterr().err
    run(request_line(0), status=1, output=Path("absent/out.jsonl"))
    assert "cannot write absent" in capsys.readouterr().err


@pytest.fixture
def meanwhile(monkeypatch):
    """Has something happen once the job has written its first result."""

    def arrange(action):
        write = Batch.write

        def write_then_act(self, result):
            write(self, result)
            monkeypatch.setattr(Batch, "write", write)
            action()

        monkeypatch.setattr(Batch, "write", write_then_act)

    return arrange


def replace_input(data):
    Path("new").write_bytes(data)
    Path("new").replace(IN)


@pytest.mark.parametrize(
    "change",
    [
        lambda data: IN.write_bytes(b""),
        lambda data: IN.write_bytes(data.replace(b"r11", b"r99")),  # ahead of the reader
        lambda data: IN.write_bytes(data.replace(b"r0", b"s0")),  # behind it
        lambda data: IN.write_bytes(data + b"{}\n"),
        lambda data: replace_input(data[: len(data) // 2]),
    ],
)
def test_an_input_that_changes_is_an_error(run, request_line, meanwhile, capsys, change):
    texts = [request_line(number, max_tokens=1, user="x" * 4000) for number in range(12)]
    meanwhile(lambda: change(IN.read_bytes()))
    run(*texts, status=1)
    assert "in.jsonl changed during the job" in capsys.readouterr().err
    before = OUT.read_bytes()
    assert len(answers(run(*texts))) == 12 and OUT.read_bytes().startswith(before)


# Windows lets no one remove an open file.
@pytest.mark.parametrize(
    "change", [lambda: OUT.write_bytes(b""), *[OUT.unlink] * (os.name != "nt")]
)
def test_an_output_that_is_taken_away_is_an_error(run, request_line, meanwhile, capsys, change):
    meanwhile(change)
    run(request_line(0), request_line(1), status=1)
    assert "out.jsonl was moved or changed" in capsys.readouterr().err


def test_lines_without_a_result_are_never_a_success(run, request_line, monkeypatch, capsys):
    monkeypatch.setattr("ailia_py.batch.answer", lambda service, lines: [])
    run(request_line(0), status=1)
    assert "1 of 1 lines have no result" in capsys.readouterr().err


def test_a_model_is_known_by_its_content(run, request_line, capsys):
    data = tiny_llama().gguf().read_bytes()
    other = Path("model-F32.gguf")  # the same name
    other.write_bytes(data[:-100] + bytes([data[-100] ^ 1]) + data[-99:])
    Path("renamed.gguf").write_bytes(data)
    before = run(request_line(0))
    run(request_line(0), request_line(1), options=["-m", str(other)], status=1)
    assert "with other weights" in capsys.readouterr().err
    resumed = run(options=["-m", "renamed.gguf"])
    assert resumed[:1] == before and len(resumed) == 2


def test_an_adapter_is_part_of_the_model(run, request_line, capsys):
    run(request_line(0))
    Path("adapter.gguf").write_bytes(b"GGUF")
    run(options=["--lora", "adapter.gguf"], status=1)
    assert "with other weights, metadata, adapter" in capsys.readouterr().err


def test_the_chat_template_is_part_of_the_model(run, request_line, capsys):
    before, template = run(request_line(0)), Path("chat.jinja")
    template.write_text(GGUFFile(tiny_llama().gguf()).metadata["tokenizer.chat_template"], "utf-8")
    assert run(options=["--chat-template", str(template)]) == before
    template.write_text("{{ messages[0].content }}", "utf-8")
    run(options=["--chat-template", str(template)], status=1)
    assert "chat template" in capsys.readouterr().err


def test_a_projector_may_be_added_but_not_changed(run, request_line, capsys):
    data = tiny_gemma4().mmproj().read_bytes()
    Path("a.gguf").write_bytes(data)
    Path("b.gguf").write_bytes(data[:-100] + bytes([data[-100] ^ 1]) + data[-99:])
    model = ["-m", str(tiny_gemma4().gguf())]
    run(request_line(0), options=model)
    assert len(run(request_line(0), request_line(1), options=[*model, "--mmproj", "a.gguf"])) == 2
    for other in [], ["--mmproj", "b.gguf"]:
        run(options=model + other, status=1)
        assert "line 2 was answered by" in capsys.readouterr().err


def test_failures_can_fail_the_job_and_be_retried(run, request_line):
    texts = request_line(0), request_line(1, max_tokens=1, messages=[user("long " * 40)])
    run(*texts, "{", options=["--n-ctx", "40", "--fail-on-error"], status=1)
    [answered] = [result for result in run() if not result["error"]]
    run(options=["--fail-on-error"], status=1)  # for earlier failures too
    retried = run(*texts, request_line(2), options=["--retry-failed", "--fail-on-error"])
    assert retried[0] == answered and answers(retried).keys() == {"r0", "r1", "r2"}


def test_the_first_releases_results_resume(run, request_line):
    """The files in `released` are a job that it ran. Its answers name the model, and no more."""
    shutil.copytree(Path(__file__).with_name("released"), ".", dirs_exist_ok=True)
    before, texts = OUT.read_bytes(), IN.read_text("utf-8").splitlines()
    results = run(*texts, request_line(0))
    assert OUT.read_bytes().startswith(before)
    assert [result["custom_id"] for result in results] == ["b", "a", "r0"]
    assert run(options=["--retry-failed"])[:2] == results[1:]


def test_a_null_method_or_url_is_left_out(run, request_line):
    [result] = run(json.dumps(json.loads(request_line(0)) | {"method": None, "url": None}))
    assert result["error"] is None
