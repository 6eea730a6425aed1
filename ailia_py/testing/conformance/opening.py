"""Exports, backends, opening files, and arguments that no function may take."""

import os
import shutil
import sys
from collections.abc import Callable
from ctypes import byref, c_char_p, c_uint, c_void_p, c_wchar_p, create_string_buffer
from pathlib import Path
from typing import Any

from ailia_py.testing.conformance.checks import Kind, Skip, check, holds, same
from ailia_py.testing.conformance.client import (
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
    Client,
    MultimodalMessage,
)
from ailia_py.testing.conformance.fixtures import Model


@check(Kind.DOCUMENTED)
def all_32_functions_are_exported(library: Any) -> None:
    same(len(set(FUNCTIONS)), 32)
    same([name for name in FUNCTIONS if not hasattr(library, name)], [])


def backends(library: Any) -> list[tuple[Any, Any]]:
    count = c_uint()
    found: list[tuple[c_char_p, c_char_p]] = []
    same(library.ailiaLLMGetBackendCount(byref(count)), SUCCESS)
    for index in range(count.value):
        found.append((c_char_p(), c_char_p()))
        same(library.ailiaLLMGetBackendName(byref(found[-1][0]), index), SUCCESS)
        same(library.ailiaLLMGetBackendDeviceName(byref(found[-1][1]), index), SUCCESS)
    return [(name.value, device.value) for name, device in found]  # earlier pointers still hold


@check(Kind.DOCUMENTED)
def the_cpu_is_a_backend_that_can_be_chosen(library: Any, new: Client, model: Model) -> None:
    names, devices = zip(*backends(library), strict=True)
    holds(all(devices) and b"CPU" in names, f"the backends are {names}, on {devices}")
    new.ok(new.SetBackend(names.index(b"CPU"))).ok(new.SetNumThreads(1)).ok(new.open(model.path))
    holds(new.ok(new.prompt()).deltas(2))


@check(Kind.CHOICE)
def a_backend_index_past_the_last_is_refused(library: Any, new: Client) -> None:
    count, name = len(backends(library)), c_char_p()
    same(library.ailiaLLMGetBackendName(byref(name), count), INVALID_ARGUMENT)
    same(library.ailiaLLMGetBackendDeviceName(byref(name), count), INVALID_ARGUMENT)
    same(new.SetBackend(count), INVALID_ARGUMENT)


@check(Kind.DOCUMENTED)
def without_qnn(library: Any, new: Client) -> None:
    if any(b"QNN" in name for name, _ in backends(library)):
        raise Skip("this library has QNN")
    same(library.ailiaLLMGetQNNModelName(byref(c_char_p())), UNIMPLEMENTED)
    same([new.SetQNNGraphSwitching(flag) for flag in (0, 1)], [SUCCESS, UNIMPLEMENTED])


@check(Kind.CHOICE)
def qnn_arguments(new: Client, folder: Path) -> None:
    same(new.SetQNNGraphSwitching(2), INVALID_ARGUMENT)
    (path := folder / "model.qnn").write_bytes(bytes(64))
    same(new.open(path), UNIMPLEMENTED)


@check(Kind.DOCUMENTED)
def backend_and_threads_come_before_the_model(llm: Client) -> None:
    same({llm.SetBackend(0), llm.SetNumThreads(1), llm.SetQNNGraphSwitching(0)}, {INVALID_STATE})


@check(Kind.DOCUMENTED)
def the_context_size_is_the_one_asked_for(llm: Client) -> None:
    same(llm.number("GetContextSize"), 2048)


@check(Kind.CHOICE)
def context_size_0_is_the_training_length(new: Client, model: Model) -> None:
    same(new.ok(new.open(model.path, 0)).number("GetContextSize"), model.context_length)


@check(Kind.DOCUMENTED, twin=["A", "W"])
def paths_with_spaces_and_japanese(new: Client, model: Model, folder: Path, twin: str) -> None:
    if model.is_split:
        raise Skip("the parts of a split model cannot be renamed")
    for kind, target, arguments in [
        ("Model", model.path, [512]),
        ("MtpModel", model.assistant, [3]),
        ("MultimodalProjector", model.projector, []),
    ]:
        if target:
            link = folder / f"モデル 𠮷 {kind}.gguf"
            if sys.platform == "win32":  # where a link needs a privilege
                shutil.copyfile(target, link)
            else:
                link.symlink_to(target)
            path = os.fsencode(link) if twin == "A" else c_wchar_p(str(link))
            new.ok(getattr(new, f"Open{kind}File{twin}")(path, *arguments))
    if model.projector:
        flags = {"image": c_uint(), "audio": c_uint()}
        new.ok(new.GetMultimodalCapabilities(*map(byref, flags.values())))
        same({kind for kind, flag in flags.items() if flag}, model.media)


@check(Kind.CHOICE, opener=["open", "open_projector", "open_assistant"])
def a_failed_open_names_the_file_and_loses_nothing(
    llm: Client, model: Model, folder: Path, opener: str
) -> None:
    with model.path.open("rb") as file:
        (folder / "cut.gguf").write_bytes(file.read(5000))
    (folder / "page.gguf").write_text("<!DOCTYPE html><title>Not Found</title>")
    expected = {"cut.gguf": BROKEN, "page.gguf": BROKEN, "missing.gguf": ERROR_FILE_API}
    for name, status in (expected | {"": ERROR_FILE_API, "n" * 300: ERROR_FILE_API}).items():
        same(getattr(llm, opener)(folder / name), status)
        holds(name[:20].encode() in llm.GetErrorDetail() != b"")
    same(getattr(llm, opener)("owner/repository:Q4_K_M"), ERROR_FILE_API)
    holds(llm.ok(llm.prompt()).deltas(2))


@check(Kind.CHOICE)
def files_of_the_wrong_kind(llm: Client, model: Model, projector: Path) -> None:
    same(llm.open(projector), llm.open_projector(model.path), BROKEN)
    if model.is_gemma4:  # some others are their own assistants
        same(llm.open_assistant(model.path), INVALID_ARGUMENT)


@check(Kind.CHOICE)
def a_second_open_drops_projector_assistant_and_prompt(
    vlm: Client, model: Model, assistant: Path
) -> None:
    vlm.ok(vlm.open_assistant(assistant)).ok(vlm.prompt()).ok(vlm.open(model.path, 512))
    same(vlm.number("GetContextSize"), 512)
    same(vlm.status("GetMultimodalCapabilities", byref(c_uint())), INVALID_STATE)
    same(vlm.status("Generate"), INVALID_STATE)
    same(vlm.open_assistant(assistant), SUCCESS)


@check(Kind.DOCUMENTED)
def prompts_need_a_model(new: Client) -> None:
    same(new.prompt_json(), INVALID_STATE)


@check(Kind.CHOICE)
def everything_else_that_needs_a_model(new: Client, model: Model) -> None:
    getters = "ContextSize", "PromptTokenCount", "GeneratedTokenCount", "DeltaTextSize"
    statuses = {
        *(new.status(f"Get{name}") for name in (*getters, "ResponseJsonSize")),
        *(new.status("Generate"), new.status("GetTokenCount", b"a")),
        *(new.prompt(), new.prompt_media("a")),
        new.open_projector(model.projector or model.path),
        new.open_assistant(model.assistant or model.path),
    }
    same(statuses, {INVALID_STATE})


@check(Kind.CHOICE)
def options_may_precede_the_model(new: Client, model: Model) -> None:
    new.ok(new.sampling(temp=0)).ok(new.SetThinking(0)).ok(new.tools(TOOLS)).ok(
        new.open(model.path)
    )
    same(new.prompt(), INVALID_STATE)  # the tools are in force
    if model.is_gemma4:
        model.whole_reply(new.ok(new.prompt_json(ASK_TIME)))
        holds("tool_calls" in new.response())


@check(Kind.DOCUMENTED)
def the_error_detail_follows_the_latest_open(library: Any, new: Client, model: Model) -> None:
    holds(library.ailiaLLMGetErrorDetail(None))
    same(new.GetErrorDetail(), b"")
    holds(new.open("missing.gguf") != SUCCESS)
    holds(detail := new.GetErrorDetail())
    same(new.ok(new.SetThinking(0)).GetErrorDetail(), detail)
    same(new.ok(new.open(model.path)).GetErrorDetail(), b"")


def calls_with_pointers() -> dict[str, tuple[Any, ...]]:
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


@check(Kind.CHOICE)
def null_pointers(library: Any, llm: Client, model: Model) -> None:
    if model.projector:
        llm.ok(llm.open_projector(model.projector))
    llm.ok(llm.prompt()).deltas(1)
    for name, arguments in calls_with_pointers().items():
        for index in (i for i, argument in enumerate(arguments) if not isinstance(argument, int)):
            status = getattr(llm, name)(*arguments[:index], None, *arguments[index + 1 :])
            same(status, INVALID_ARGUMENT, about=name)
            holds(b"NULL" in llm.GetErrorDetail())
    for name in "Create", "GetBackendCount", "GetQNNModelName":
        same(getattr(library, f"ailiaLLM{name}")(None), INVALID_ARGUMENT)
    for name in "GetBackendName", "GetBackendDeviceName":
        same(getattr(library, f"ailiaLLM{name}")(None, 0), INVALID_ARGUMENT)
    holds(llm.ok(llm.prompt()).deltas(2))


@check(Kind.CHOICE, handle=["null", "destroyed"])
def a_handle_that_is_not_one(create: Callable[[], Client], handle: str) -> None:
    client = create()
    client.Destroy()
    create()  # it must not take over the first one's identity
    client.handle = client.handle if handle == "destroyed" else c_void_p()
    flags = "SetBackend", "SetNumThreads", "SetQNNGraphSwitching", "SetThinking"
    calls = calls_with_pointers() | dict.fromkeys(flags, (0,)) | {"SetTools": (None,)}
    statuses = {getattr(client, name)(*arguments) for name, arguments in calls.items()}
    same(statuses | {client.sampling()}, {INVALID_ARGUMENT})
    holds(client.GetErrorDetail())
    client.Destroy()


@check(Kind.CHOICE)
def text_that_is_not_unicode(llm: Client) -> None:
    bad = "日本語".encode("shift_jis")
    statuses = {
        llm.OpenModelFileW("\ud800.gguf", 0),
        llm.SetTools(bad),
        llm.SetPromptJson(b'[{"role": "user", "content": "%s"}]' % bad),
        llm.SetPromptJson(rb'[{"role": "user", "content": "\ud800"}]'),
        llm.SetPrompt(byref(ChatMessage(b"user", bad)), 1),
        llm.status("GetTokenCount", bad),
    }
    same(statuses, {INVALID_ARGUMENT})
    holds(b"UTF-8" in llm.GetErrorDetail())
    if sys.platform != "win32":  # where a path may be in the ANSI code page
        same(llm.OpenModelFileA(bad, 0), INVALID_ARGUMENT)
