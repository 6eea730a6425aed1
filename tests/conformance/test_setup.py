import os
from ctypes import byref, c_char_p, c_uint, c_void_p, c_wchar_p, create_string_buffer

import pytest

from support.c_client import (
    ASK_TIME,
    BROKEN,
    ERROR_FILE_API,
    FUNCTIONS,
    INVALID_ARGUMENT,
    INVALID_STATE,
    SUCCESS,
    TOOLS,
    UNIMPLEMENTED,
    ChatMessage,
    MultimodalMessage,
)

choice = pytest.mark.choice


def test_all_32_functions_are_exported(library):
    assert len(set(FUNCTIONS)) == 32
    assert [name for name in FUNCTIONS if not hasattr(library, name)] == []


def backends(library):
    count, found = c_uint(), []
    assert library.ailiaLLMGetBackendCount(byref(count)) == SUCCESS
    for index in range(count.value):
        found.append((c_char_p(), c_char_p()))
        assert library.ailiaLLMGetBackendName(byref(found[-1][0]), index) == SUCCESS
        assert library.ailiaLLMGetBackendDeviceName(byref(found[-1][1]), index) == SUCCESS
    return [(name.value, device.value) for name, device in found]  # earlier pointers still hold


def test_the_cpu_is_a_backend_that_can_be_chosen(library, new, model):
    names, devices = zip(*backends(library), strict=True)
    assert all(devices)
    new.ok(new.SetBackend(names.index(b"CPU"))).ok(new.SetNumThreads(1)).ok(new.open(model))
    assert new.ok(new.prompt()).deltas(2)


@choice
def test_a_backend_index_past_the_last_is_refused(library, new):
    count, name = len(backends(library)), c_char_p()
    assert library.ailiaLLMGetBackendName(byref(name), count) == INVALID_ARGUMENT
    assert library.ailiaLLMGetBackendDeviceName(byref(name), count) == INVALID_ARGUMENT
    assert new.SetBackend(count) == INVALID_ARGUMENT


def test_without_qnn(library, new):
    if any(b"QNN" in name for name, _ in backends(library)):
        pytest.skip("this library has QNN")
    assert library.ailiaLLMGetQNNModelName(byref(c_char_p())) == UNIMPLEMENTED
    assert [new.SetQNNGraphSwitching(flag) for flag in (0, 1)] == [SUCCESS, UNIMPLEMENTED]


@choice
def test_qnn_arguments(new, tmp_path):
    assert new.SetQNNGraphSwitching(2) == INVALID_ARGUMENT
    (path := tmp_path / "model.qnn").write_bytes(bytes(64))
    assert new.open(path) == UNIMPLEMENTED


def test_backend_and_threads_come_before_the_model(llm):
    assert {llm.SetBackend(0), llm.SetNumThreads(1), llm.SetQNNGraphSwitching(0)} == {INVALID_STATE}


def test_the_context_size_is_the_one_asked_for(llm):
    assert llm.number("GetContextSize") == 2048


@choice
def test_context_size_0_is_the_training_length(new, model):
    from ailia_loaders.gguf.file import GGUFFile

    keys = GGUFFile(model).metadata
    trained = keys[f"{keys['general.architecture']}.context_length"]
    assert new.ok(new.open(model, 0)).number("GetContextSize") == trained


@pytest.mark.parametrize("twin", ["A", "W"])
def test_paths_with_spaces_and_japanese(new, model, projector, assistant, tmp_path, twin):
    opens = {
        "Model": (model, 512),
        "MtpModel": (assistant, 3),
        "MultimodalProjector": (projector,),
    }
    for kind, (target, *arguments) in opens.items():
        (path := tmp_path / f"モデル 𠮷 {kind}.gguf").symlink_to(target)
        path = os.fsencode(path) if twin == "A" else c_wchar_p(str(path))
        new.ok(getattr(new, f"Open{kind}File{twin}")(path, *arguments))
    vision, audio = c_uint(), c_uint()
    new.ok(new.GetMultimodalCapabilities(byref(vision), byref(audio)))
    assert vision.value and audio.value


@choice
@pytest.mark.parametrize("opener", ["open", "open_projector", "open_assistant"])
def test_a_failed_open_names_the_file_and_loses_nothing(llm, model, tmp_path, opener):
    with model.open("rb") as file:
        (tmp_path / "cut.gguf").write_bytes(file.read(5000))
    (tmp_path / "page.gguf").write_text("<!DOCTYPE html><title>Not Found</title>")
    expected = {"cut.gguf": BROKEN, "page.gguf": BROKEN, "missing.gguf": ERROR_FILE_API}
    for name, status in (expected | {"": ERROR_FILE_API, "n" * 300: ERROR_FILE_API}).items():
        assert getattr(llm, opener)(tmp_path / name) == status
        assert name[:20].encode() in llm.GetErrorDetail() != b""
    assert getattr(llm, opener)("owner/repository:Q4_K_M") == ERROR_FILE_API
    assert llm.ok(llm.prompt()).deltas(2)


@choice
def test_files_of_the_wrong_kind(llm, model, projector):
    assert llm.open(projector) == llm.open_projector(model) == BROKEN
    assert llm.open_assistant(model) == INVALID_ARGUMENT


@choice
def test_a_second_open_drops_projector_assistant_and_prompt(vlm, model, assistant):
    vlm.ok(vlm.open_assistant(assistant)).ok(vlm.prompt()).ok(vlm.open(model, 512))
    assert vlm.number("GetContextSize") == 512
    assert vlm.status("GetMultimodalCapabilities", byref(c_uint())) == INVALID_STATE
    assert vlm.status("Generate") == INVALID_STATE
    assert vlm.open_assistant(assistant) == SUCCESS


def test_prompts_need_a_model(new):
    assert new.prompt_json() == INVALID_STATE


@choice
def test_everything_else_that_needs_a_model(new, projector, assistant):
    getters = "ContextSize", "PromptTokenCount", "GeneratedTokenCount", "DeltaTextSize"
    statuses = {
        *(new.status(f"Get{name}") for name in (*getters, "ResponseJsonSize")),
        *(new.status("Generate"), new.status("GetTokenCount", b"a")),
        *(new.prompt(), new.prompt_media("a")),
        *(new.open_projector(projector), new.open_assistant(assistant)),
    }
    assert statuses == {INVALID_STATE}


@choice
def test_options_may_precede_the_model(new, model):
    new.ok(new.sampling(temp=0)).ok(new.SetThinking(0)).ok(new.tools(TOOLS)).ok(new.open(model))
    new.ok(new.prompt_json(ASK_TIME)).deltas()
    assert "tool_calls" in new.response()


def test_the_error_detail_follows_the_latest_open(library, new, model):
    assert library.ailiaLLMGetErrorDetail(None)
    assert new.GetErrorDetail() == b""
    assert new.open("missing.gguf") != SUCCESS
    assert (detail := new.GetErrorDetail())
    assert new.ok(new.SetThinking(0)).GetErrorDetail() == detail
    assert new.ok(new.open(model)).GetErrorDetail() == b""


def calls_with_pointers():
    """Each function that takes a handle and a pointer, with sound arguments."""
    out, buffer, path = byref(c_uint()), create_string_buffer(4096), "x.gguf"
    counts = "ContextSize DeltaTextSize ResponseJsonSize PromptTokenCount GeneratedTokenCount"
    return {
        **{f"Get{name}": (out,) for name in counts.split()},
        **{f"Open{kind}FileA": (path.encode(), 3) for kind in ("Model", "MtpModel")},
        **{f"Open{kind}FileW": (path, 3) for kind in ("Model", "MtpModel")},
        "OpenMultimodalProjectorFileA": (path.encode(),),
        "OpenMultimodalProjectorFileW": (path,),
        "GetMultimodalCapabilities": (out, out),
        "Generate": (out,),
        "GetDeltaText": (buffer, 4096),
        "GetResponseJson": (buffer, 4096),
        "GetTokenCount": (out, b"text"),
        "SetPrompt": (byref(ChatMessage(b"user", b"Hi")), 1),
        "SetMultimodalPrompt": (byref(MultimodalMessage(b"user", b"Hi")), 1),
        "SetPromptJson": (b'[{"role": "user", "content": "Hi"}]',),
    }


@choice
def test_null_pointers(library, vlm):
    vlm.ok(vlm.prompt()).deltas(1)
    for name, arguments in calls_with_pointers().items():
        for index in (i for i, argument in enumerate(arguments) if not isinstance(argument, int)):
            status = getattr(vlm, name)(*arguments[:index], None, *arguments[index + 1 :])
            assert status == INVALID_ARGUMENT, name
            assert b"NULL" in vlm.GetErrorDetail()
    for name in "Create", "GetBackendCount", "GetQNNModelName":
        assert getattr(library, f"ailiaLLM{name}")(None) == INVALID_ARGUMENT
    for name in "GetBackendName", "GetBackendDeviceName":
        assert getattr(library, f"ailiaLLM{name}")(None, 0) == INVALID_ARGUMENT
    assert vlm.ok(vlm.prompt()).deltas(2)


@choice
@pytest.mark.parametrize("destroyed", [False, True], ids=["null", "destroyed"])
def test_a_handle_that_is_not_one(create, destroyed):
    client = create()
    client.Destroy()
    create()  # it must not take over the first one's identity
    client.handle = client.handle if destroyed else c_void_p()
    flags = "SetBackend", "SetNumThreads", "SetQNNGraphSwitching", "SetThinking"
    calls = calls_with_pointers() | dict.fromkeys(flags, (0,)) | {"SetTools": (None,)}
    statuses = {getattr(client, name)(*arguments) for name, arguments in calls.items()}
    assert statuses | {client.sampling()} == {INVALID_ARGUMENT}
    assert client.GetErrorDetail()
    client.Destroy()


@choice
def test_text_that_is_not_unicode(llm):
    bad = "日本語".encode("shift_jis")
    statuses = {
        llm.OpenModelFileA(bad, 0),
        llm.OpenModelFileW("\ud800.gguf", 0),
        llm.SetTools(bad),
        llm.SetPromptJson(b'[{"role": "user", "content": "%s"}]' % bad),
        llm.SetPromptJson(rb'[{"role": "user", "content": "\ud800"}]'),
        llm.SetPrompt(byref(ChatMessage(b"user", bad)), 1),
        llm.status("GetTokenCount", bad),
    }
    assert statuses == {INVALID_ARGUMENT}
    assert b"UTF-8" in llm.GetErrorDetail()
