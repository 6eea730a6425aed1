"""The examples in each language, run as their comments say: under `ailia-py exec`."""

import pytest

from support.programs import EXAMPLES, command_for, run_exec

TOOL_ROUNDS = [
    "cpp/tool_round.cpp",
    "tool_round.py",
    "csharp/ToolRound.cs",
    "java/ToolRound.java",
    "dart/tool_round.dart",
]
DESCRIPTIONS = [
    "cpp/describe_structs.cpp",
    "cpp/describe_json.cpp",
    "describe.py",
    "csharp/Describe.cs",
    "java/Describe.java",
    "dart/describe.dart",
]


def output(source, folder, *arguments, **variables):
    result = run_exec("--strict", *command_for(EXAMPLES / source, folder), *arguments, **variables)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


@pytest.mark.parametrize("source", TOOL_ROUNDS)
def test_a_scripted_failure_and_tool_round_with_no_model(source, tmp_path):
    script = EXAMPLES / "tool_round.jsonl"
    text = output(source, tmp_path, tmp_path / "absent.gguf", AILIA_PY_SCRIPT=script)
    failure, call, answer = text.splitlines()
    assert failure == "Asking again after: the device is out of memory (status -5)"
    assert call.startswith("lookup_stock(") and "DEMO-1" in call and call.endswith(") = 12")
    assert "There are 12 in stock: 在庫あり 📦" in answer


@pytest.mark.slow
@pytest.mark.parametrize("source", DESCRIPTIONS)
def test_smolvlm_describes_the_picture(source, smolvlm, tmp_path):
    print(text := output(source, tmp_path, *smolvlm, EXAMPLES / "shapes.png"))
    assert all(word in text.lower() for word in ("red", "circle", "blue", "square"))
