"""`ailia-py conformance`, on our library and on wrong ones."""

import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from ailia_py.cli import execute
from ailia_py.testing.conformance import CHECKS
from ailia_py.testing.conformance.checks import Kind, Mismatch
from ailia_py.testing.conformance.fixtures import Fixtures, Model
from support.c_client import built_library, load_library
from support.programs import tool
from support.talker import talker

# Each fault of wrong.c, and a check that finds it.
FAULTS = {
    "repeats_the_last_token": "the_delta_after_done_is_empty",
    "forgets_context_full": "generate_repeats_a_setters_context_full[prompt]",
    "does_not_count_the_nul": "the_response_is_the_joined_deltas",
    "says_done_with_255": "a_chat_reads_a_delta_after_every_generate",
    "keeps_tools_after_null": "tools_allow_only_json_prompts_until_cleared[None]",
}


def wrong_library(fault, folder):
    source, ours = Path(__file__).with_name("wrong.c"), built_library()
    options = ["-shared", "-fPIC", f"-D{fault}", f"-I{ours.parent}", "-o", folder / "wrong.so"]
    linking = ["-Wl,--no-as-needed", ours, f"-Wl,-rpath,{ours.parent}", "-ldl"]
    subprocess.run([tool("cc"), source, *options, *linking], check=True)
    return folder / "wrong.so"


@pytest.fixture
def conformance(capsys):
    def run(library, *options, model=None):
        files = talker()
        given = [model] if model else [files.model, "--mmproj", files.projector]
        given += [] if model else ["--mtp", files.assistant]
        status = execute(["conformance", *map(str, [library, "-m", *given, *options])])
        output, errors = capsys.readouterr()
        verdicts = re.findall(r"(?m)^(passed|FAILED|skipped) +\w+ +(.*)", output)
        return status, {name: verdict for verdict, name in verdicts}, output + errors

    return run


@pytest.mark.parametrize("fault", FAULTS)
def test_a_check_finds_each_fault(fault, tmp_path):
    library = load_library(wrong_library(fault, tmp_path))
    with pytest.raises(Mismatch):
        Fixtures(library, Model.read(talker().model), tmp_path).run(CHECKS[FAULTS[fault]])


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_the_command_fails_on_each_wrong_library(fault, conformance, tmp_path):
    status, verdicts, _ = conformance(wrong_library(fault, tmp_path))
    assert (status, verdicts[FAULTS[fault]]) == (1, "FAILED")
    assert verdicts["a_reply_ends"] == verdicts["malformed_calls"] == "passed"
    assert {CHECKS[name].kind for name in verdicts} == {Kind.DOCUMENTED, Kind.APPS}


@pytest.mark.slow
def test_the_command_passes_on_our_library(conformance):
    status, verdicts, output = conformance(built_library(), "--choices")
    assert (status, list(verdicts)) == (0, list(CHECKS)), output
    assert all(verdict == "passed" for name, verdict in verdicts.items() if "jni" not in name)


@pytest.mark.slow
def test_it_passes_with_a_model_that_is_not_gemma_4(conformance, smollm):
    status, verdicts, output = conformance(built_library(), "--choices", model=smollm)
    assert status == 0, output
    assert verdicts["the_response_is_the_joined_deltas"] == "passed"
    assert verdicts["thinking_is_kept_apart"] == verdicts["unreadable_media[image]"] == "skipped"


def test_a_crash_or_a_hang_fails_one_check(conformance, tmp_path):
    library = wrong_library("crashes_and_hangs", tmp_path)
    status, verdicts, output = conformance(library, "-k", "error_detail", "-k", "and_opened_again")
    assert (status, list(verdicts.values())) == (1, ["FAILED", "passed"])
    assert "Segmentation fault" in output and "last words" in output
    status, _, output = conformance(library, "--choices", "-k", "qnn_arg", "--timeout", "0.5")
    assert status == 1 and "no answer within 0.5 s" in output


def test_what_cannot_be_checked_is_an_error(conformance, tmp_path):
    (text := tmp_path / "text.so").write_text("not a library" * 9)
    for (status, verdicts, output), cause in [
        (conformance(tmp_path), "is not a file"),
        (conformance(text), "invalid ELF header"),
        (conformance(text, "-k", "null_pointers"), "only with --choices"),
        (conformance(text, model=talker().projector), "not a language model"),
    ]:
        assert (status, verdicts) == (1, {}) and cause in output


@pytest.mark.slow
def test_it_runs_from_the_wheel(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=Path(__file__).parents[2], check=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path)
    assert (tmp_path / "ailia_py/compat/served/ailia_llm.py").is_file()
    code = (
        "import sys; sys.modules['pytest'] = None; import ailia_py.cli as cli; print(cli.__file__)"
    )
    arguments = ["conformance", built_library(), "-m", talker().model, "-k", "a_reply_ends"]
    command = [sys.executable, "-c", f"{code}; cli.main()", *arguments]
    output = subprocess.check_output(command, cwd=tmp_path, env={}, text=True)
    assert output.startswith(str(tmp_path)) and "passed  documented a_reply_ends" in output
