"""The C source of the shared library: cffi's embedding, behind a start that can fail."""

import io
import os
import sys
from contextlib import redirect_stdout
from pathlib import Path
from string import Template

import cffi

from ailia_py.capi.signatures import PREFIX, SIGNATURES, Signature

__all__ = ["write_source"]

_MODULE = "_ailia_py_library"

# Left alone, cffi would not find a virtual environment, and every function would return 0.
_START = Template(r"""
#include <dlfcn.h>
#include <pthread.h>
#include <semaphore.h>
#include <unistd.h>
#include "ailia_llm.h"

static int py_connect(char *problem, size_t size);

static char problem[2048] = "ailia-py could not load cffi; see the standard error stream";
static int failure;
static sem_t started;

static void fail(int status, const char *cause) {
    failure = status;
    snprintf(problem, sizeof problem, "ailia-py could not start Python: %s", cause);
}

static void start_python(void) {
    PyPreConfig early;
    PyConfig config;
    PyStatus status;
    /* Extension modules look for Python's symbols in the global scope. */
    if (!dlopen($libpython, RTLD_NOW | RTLD_GLOBAL)) {
        fail(AILIA_LLM_STATUS_OTHER_ERROR, dlerror());
        return;
    }
    /* Isolated: the host keeps its locale, its signals and its stdio. */
    PyPreConfig_InitIsolatedConfig(&early);
    early.utf8_mode = 1;
    status = Py_PreInitialize(&early);
    PyConfig_InitIsolatedConfig(&config);
    if (!PyStatus_Exception(status))
        status = PyConfig_SetBytesString(&config, &config.executable, $executable);
    if (!PyStatus_Exception(status))
        status = Py_InitializeFromConfig(&config);
    PyConfig_Clear(&config);
    if (PyStatus_Exception(status)) {
        fail(AILIA_LLM_STATUS_OTHER_ERROR, status.err_msg ? status.err_msg : "it exited");
        return;
    }
    PyEval_SaveThread();
    if (!py_connect(problem, sizeof problem))
        failure = AILIA_LLM_STATUS_OTHER_ERROR;
}

/* Python's main thread is our own, because the caller's may be short-lived or short of stack. */
static void *python_main_thread(void *unused) {
    start_python();
    sem_post(&started);
    for (;;)
        pause();
    return unused;
}

static void start_once(void) {
    pthread_t thread;
    if (strncmp(Py_GetVersion(), "$version.", strlen("$version."))) {
        fail(AILIA_LLM_STATUS_OTHER_ERROR, "the process has another version than $version");
    } else if (!Py_IsInitialized()) {
        sem_init(&started, 0, 0);
        if (pthread_create(&thread, NULL, python_main_thread, NULL))
            fail(AILIA_LLM_STATUS_THREAD_ERROR, "no thread could be created");
        else
            while (sem_wait(&started)) {}
    }
}

static int start(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    static _Atomic int connected;
    pthread_once(&once, start_once);
    if (failure)
        return failure;
    if (!Py_IsInitialized())  /* the host's Python has ended */
        return AILIA_LLM_STATUS_OTHER_ERROR;
    /* Not within the once: there, a caller that holds the GIL would wait for one that needs it. */
    if (!connected)
        connected = py_connect(problem, sizeof problem);
    return connected ? 0 : AILIA_LLM_STATUS_OTHER_ERROR;
}
""")

_CONNECT = Template("""
import sys
from $module import ffi

sys.path += [folder for folder in $path if folder not in sys.path]
try:
    from ailia_py.capi.boundary import entry_point
    from ailia_py.capi.signatures import PREFIX, SIGNATURES

    for signature in SIGNATURES:
        name = "py_" + signature.name.removeprefix(PREFIX)
        on_error = -128 if signature.result == "int " else 0
        ffi.def_extern(name, error=on_error)(entry_point(signature))
    problem = b""
except Exception as error:
    problem = f"ailia-py does not import in {sys.executable}: {error!r}".encode(errors="replace")

@ffi.def_extern()
def py_connect(buffer, size):
    text = problem[: size - 1] + bytes(1)
    ffi.memmove(buffer, text, len(text))
    return not problem
""")


def write_source(target: Path, libpython: Path) -> None:
    builder = cffi.FFI()
    declarations = [f"{_inner(signature)};" for signature in SIGNATURES]
    builder.cdef(
        'extern "Python" { int py_connect(char *, size_t); ' + " ".join(declarations) + "}"
    )
    builder.embedding_api("")
    # The first entry is the folder of the running script, which is no part of the environment.
    folders = [str(Path(folder).absolute()) for folder in sys.path[not sys.flags.safe_path :]]
    builder.embedding_init_code(_CONNECT.substitute(module=_MODULE, path=ascii(folders)))
    start = _START.substitute(
        libpython=_c_string(libpython),
        executable=_c_string(sys.executable),
        version=f"{sys.version_info.major}.{sys.version_info.minor}",
    )
    builder.set_source(_MODULE, start + "".join(map(_exported, SIGNATURES)))
    with redirect_stdout(io.StringIO()):
        builder.emit_c_code(str(target))


def _c_string(path: str | Path) -> str:
    return '"' + "".join(f"\\{byte:03o}" for byte in os.fsencode(path)) + '"'


def _inner_name(signature: Signature) -> str:
    return "py_" + signature.name.removeprefix(PREFIX)


def _inner(signature: Signature) -> str:
    """The declaration of the Python side, to which each pointer is an address."""
    result = "uintptr_t " if signature.result.endswith("*") else "int "
    kinds = ["uintptr_t" if kind.endswith("*") else kind for kind, _ in signature.parameters]
    return f"{result}{_inner_name(signature)}({', '.join(kinds)})"


def _exported(signature: Signature) -> str:
    arguments = [f"(uintptr_t){n}" if kind.endswith("*") else n for kind, n in signature.parameters]
    call = f"{_inner_name(signature)}({', '.join(arguments)})"
    body = {
        "void ": f"if (!start()) {call};",
        "int ": f"int status = start(); return status ? status : {call};",
        "const char *": f"return start() ? problem : (const char *){call};",
    }[signature.result]
    first = "if (done) *done = 0; " if signature.operation == "Generate" else ""
    return f"static {_inner(signature)};\n{signature.prototype} {{ {first}{body} }}\n"
