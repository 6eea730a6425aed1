"""The call patterns of the vendor's Kotlin, Flutter and Unity wrappers, and of its apps."""

import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_uint
from pathlib import Path
from typing import Any

from ailia_py.testing.conformance.checks import Kind, Skip, check, holds, same
from ailia_py.testing.conformance.client import (
    ASK_TIME,
    CONTEXT_FULL,
    FUNCTIONS,
    HELLO,
    SUCCESS,
    TOOLS,
    Client,
    media,
    user,
)
from ailia_py.testing.conformance.fixtures import Model

UNWRITTEN = 0xDEAD
TOO_LONG = user("1 2 " * 2048)
# Programs that need a process of their own. Their arguments are the library and the model.
HOSTS = {
    "is_closed_and_opened_again": """
for _ in range(2):
    llm = Client(library := open_library(sys.argv[1]))
    llm.Destroy()
    (_ctypes.FreeLibrary if sys.platform == "win32" else _ctypes.dlclose)(library._handle)
""",
    "is_generating_when_its_host_exits": """
llm, generating = Client(open_library(sys.argv[1])), threading.Event()
llm.ok(llm.open(sys.argv[2]))
def generate():
    while llm.prompt() == 0 and llm.status("Generate") == 0:
        generating.set()
        llm.deltas(64)
threading.Thread(target=generate).start()
generating.wait()
""",
}
_HOST = """
import _ctypes, ctypes, sys, threading
from ailia_py.testing.conformance.client import Client, open_library
{}
ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None).exit(42)
"""


def on_a_new_thread(function: Callable[..., Any], *arguments: object) -> Any:
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *arguments).result()


@check(Kind.APPS)
def a_chat_reads_a_delta_after_every_generate(llm: Client, model: Model) -> None:
    """Kotlin's keeps the last one too. Unity and Flutter compare `done` with 1."""
    history = [{"role": "system", "content": "Be brief."}, *user("Hello")]
    for question in "Thank you", "":
        llm.ok(llm.prompt(history))
        deltas: list[bytes] = []
        done = 0
        while not done and len(deltas) < 256:
            holds((done := llm.number("Generate")) in (0, 1), f"done is {done}")
            deltas.append(llm.text("GetDeltaText"))
        model.should(done, "end its reply within 256 tokens")
        same(deltas[-1], b"", about="the delta that comes with done")
        history += [{"role": "assistant", "content": b"".join(deltas).decode()}, *user(question)]


@check(Kind.APPS, setter=["prompt", "prompt_json"])
def generate_repeats_a_setters_context_full(llm: Client, setter: str) -> None:
    """Flutter's and Unity's apps ignore the setter, and clear their history by this status."""
    llm.ok(llm.prompt()).deltas(1)
    getattr(llm, setter)(TOO_LONG)
    for _ in range(2):
        done = c_uint(UNWRITTEN)
        same((llm.Generate(byref(done)), done.value), (CONTEXT_FULL, 0))
    holds(llm.ok(llm.prompt()).deltas(2))


@check(Kind.APPS)
def done_is_written_on_a_failure(llm: Client) -> None:
    """Flutter passes uninitialised memory, and reads it before the status."""
    done = c_uint(UNWRITTEN)
    holds(llm.Generate(byref(done)) != SUCCESS, "Generate succeeded with no prompt")
    holds(done.value in (0, 1), "done was not written")


@check(Kind.APPS)
def the_capability_flags_are_0_or_1(vlm: Client, model: Model) -> None:
    flags = {"image": c_uint(UNWRITTEN), "audio": c_uint(UNWRITTEN)}
    vlm.ok(vlm.GetMultimodalCapabilities(*map(byref, flags.values())))
    same([flag.value for flag in flags.values()], [int(kind in model.media) for kind in flags])


@check(Kind.APPS)
def the_first_backend_and_0_threads_are_set_before_every_open(new: Client, model: Model) -> None:
    new.ok(new.SetBackend(0)).ok(new.SetNumThreads(0)).ok(new.open(model.path))
    holds(new.ok(new.prompt()).deltas(2))


@check(Kind.APPS)
def screens_share_a_handle_and_reset_its_options(llm: Client) -> None:
    expected = llm.ok(llm.prompt()).deltas(8)
    llm.ok(llm.tools(TOOLS)).ok(llm.SetThinking(1)).ok(llm.sampling(temp=1))
    llm.ok(llm.prompt_json(ASK_TIME)).deltas(2)  # the user leaves in mid-reply
    llm.ok(llm.SetTools(None)).ok(llm.SetThinking(0)).ok(llm.sampling(temp=0))
    same(llm.ok(llm.prompt()).deltas(8), expected)


@check(Kind.APPS)
def counting_tokens_does_not_disturb_a_reply(llm: Client) -> None:
    expected = llm.ok(llm.prompt()).deltas(8)
    llm.ok(llm.prompt())
    for index, delta in enumerate(expected, 1):
        llm.number("Generate")
        holds(llm.number("GetTokenCount", "ここまでの text".encode() * index))
        same(llm.text("GetDeltaText"), delta)


@check(Kind.APPS)
def a_handle_changes_its_thread_between_calls(library: Any, model: Model) -> None:
    """A Dart isolate does that, and Kotlin's and C#'s finalizers destroy it on one more."""
    llm = on_a_new_thread(Client, library)
    llm.ok(on_a_new_thread(llm.open, model.path)).ok(llm.sampling(temp=0))
    expected = llm.ok(llm.prompt()).deltas(4)
    llm.ok(on_a_new_thread(llm.prompt))
    same([delta for _ in expected for delta in on_a_new_thread(llm.deltas, 1)], expected)
    on_a_new_thread(llm.Destroy)


@check(Kind.APPS)
def three_workers_generate_at_once(create: Callable[[], Client], model: Model) -> None:
    def chat(llm: Client) -> list[bytes]:
        return llm.ok(llm.open(model.path)).ok(llm.sampling(temp=0)).ok(llm.prompt()).deltas(8)

    with ThreadPoolExecutor(3) as workers:
        replies = list(workers.map(chat, [create() for _ in range(3)]))
    holds(replies[0])
    same(*replies)


@check(Kind.APPS)
def media_bytes_come_with_an_empty_path(vlm: Client, image: Path) -> None:
    entries = media(path=image), media(path="", data=image.read_bytes())
    same(*(vlm.ok(vlm.prompt_media("<__media__>Hi", each)).deltas(4) for each in entries))


@check(Kind.CHOICE)
def no_messages_clear_the_prompt(llm: Client) -> None:
    """One revision of the Flutter app does this before each media prompt."""
    expected = llm.ok(llm.prompt()).deltas(2)
    holds(llm.ok(llm.prompt([])).status("Generate") != SUCCESS)
    same(llm.ok(llm.prompt(HELLO)).deltas(2), expected)


@check(Kind.APPS)
def the_jni_entry_points_are_all_there_or_none(library: Any) -> None:
    absent = "FileW", "GetGeneratedTokenCount"
    methods = ["testJNI", *(name for name in FUNCTIONS if not name.endswith(absent))]
    missing = [m for m in methods if not hasattr(library, f"Java_axip_ailia_1llm_AiliaLLM_{m}")]
    if missing == methods:
        raise Skip("the library has no JNI")
    same(missing, [], about="the missing ones")


@check(Kind.APPS, fate=list(HOSTS))
def the_library(library: Any, model: Model, fate: str) -> None:
    """Flutter 1.3 probes it by opening it, and the apps generate on workers."""
    if not (path := getattr(library, "_name", None)):
        raise Skip("this needs a shared library")
    command = [sys.executable, "-c", _HOST.format(HOSTS[fate]), path, model.path]
    host = subprocess.run(command, capture_output=True, text=True, errors="replace")
    same(host.returncode, 42, about=f"{host.stderr[-300:]} the host's status".strip())
