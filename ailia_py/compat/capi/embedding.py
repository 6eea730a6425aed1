"""The C source of the shared library: it starts Python and calls `capi`'s function pointers.

cffi's embedding would write most of this, but it returns 0, which is SUCCESS, when it cannot
start, and on Python 3.11 it can abort a process that already runs Python.
"""

import os
import sys
from pathlib import Path
from string import Template

from ailia_py.compat.capi.exiting import EXITING
from ailia_py.compat.capi.signatures import SIGNATURES, Signature

__all__ = ["source"]

_SOURCE = Template(r"""
#include <Python.h>
#include <dlfcn.h>
#include <pthread.h>
#include <semaphore.h>
#include <unistd.h>
#include "ailia_llm.h"

enum { HALT = $count };
static void *functions[HALT + 1];
static _Atomic int connected, failure;
static char problem[2048];
static sem_t started;

static int start(void);
$exiting
static void fail(int status, const char *cause) {
    snprintf(problem, sizeof problem, "ailia-py could not start in %s: %s", $executable, cause);
    failure = status;
}

/* Several threads may come here at once; they find the same pointers. */
static void connect_to_capi(void) {
    PyGILState_STATE state = PyGILState_Ensure();
    PyObject *names = PyDict_New();
    PyObject *ran = names ? PyRun_String($connect, Py_file_input, names, names) : NULL;
    PyObject *cause = ran ? PyDict_GetItemString(names, "problem") : NULL;
    if (!ran) {
        PyErr_Clear();
        fail(AILIA_LLM_STATUS_OTHER_ERROR, "the import was interrupted");
    } else if (cause) {
        fail(AILIA_LLM_STATUS_OTHER_ERROR, PyBytes_AsString(cause));
    } else {
        memcpy(functions, PyBytes_AsString(PyDict_GetItemString(names, "table")), sizeof functions);
        connected = 1;
    }
    Py_XDECREF(ran);
    Py_XDECREF(names);
    PyGILState_Release(state);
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
    if (!PyStatus_Exception(status))  /* this is how Python finds a virtual environment */
        status = PyConfig_SetBytesString(&config, &config.executable, $executable);
    if (!PyStatus_Exception(status))
        status = Py_InitializeFromConfig(&config);
    PyConfig_Clear(&config);
    if (PyStatus_Exception(status)) {
        fail(AILIA_LLM_STATUS_OTHER_ERROR, status.err_msg ? status.err_msg : "Python exited");
        return;
    }
    PyRun_SimpleString($prepare);
    PyEval_SaveThread();
    connect_to_capi();
}

/* Python's main thread is our own, because the caller's may be short-lived or short of stack. */
static void *python_main_thread(void *unused) {
    start_python();
    sem_post(&started);
    keep_handler_first();
    for (;;)
        pause();
    return unused;
}

static void start_once(void) {
    pthread_t thread;
    if (strncmp(Py_GetVersion(), "$version.", strlen("$version."))) {
        fail(AILIA_LLM_STATUS_OTHER_ERROR, "the process runs another Python than $version");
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
    pthread_once(&once, start_once);
    if (!failure && !Py_IsInitialized())
        fail(AILIA_LLM_STATUS_OTHER_ERROR, "the host's Python has ended");
    /* Not within the once: there, a caller that holds the GIL would wait for one that needs it. */
    if (!failure && !connected)
        connect_to_capi();
    return failure;
}

static const char *cause(void) {
    return exiting ? "the process is exiting" : problem;
}

$exports
""")

# For a Python that the library has started. Importing `signal` takes an unhandled SIGINT, and
# Ctrl-C would no longer end the host.
_PREPARE = Template("""
import signal, sys
sys.path[:] = dict.fromkeys($folders + sys.path)
if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
""")

_CONNECT = Template("""
try:
    import ctypes, sys
    sys.path += [folder for folder in $folders if folder not in sys.path]
    from ailia_py.compat import capi
    from ailia_py.compat.capi.computing import halt
    functions = [*(getattr(capi, name) for name in $names), halt]
    table = b"".join(bytes(ctypes.cast(function, ctypes.c_void_p)) for function in functions)
except Exception as error:
    problem = repr(error).encode(errors="replace")
""")


def source(libpython: Path) -> str:
    # The first entry is the folder of the running script, which is no part of the environment.
    folders = [str(Path(folder).absolute()) for folder in sys.path[not sys.flags.safe_path :]]
    connect = _CONNECT.substitute(folders=ascii(folders), names=[each.name for each in SIGNATURES])
    return _SOURCE.substitute(
        count=len(SIGNATURES),
        exiting=EXITING,
        prepare=_c_string(_PREPARE.substitute(folders=ascii(folders))),
        connect=_c_string(connect),
        libpython=_c_string(libpython),
        executable=_c_string(sys.executable),
        version=f"{sys.version_info.major}.{sys.version_info.minor}",
        exports="\n".join(_export(index, each) for index, each in enumerate(SIGNATURES)),
    )


def _c_string(text: str | Path) -> str:
    return '"' + "".join(f"\\{byte:03o}" for byte in os.fsencode(text)) + '"'


def _export(index: int, signature: Signature) -> str:
    arguments = ", ".join(parameter.name for parameter in signature.parameters)
    call = f"((__typeof__(&{signature.name}))functions[{index}])({arguments})"
    body = {
        "void ": f"if (!enter()) {call}; leave(0);",
        "int ": f"int status = enter(); return leave(status ? status : {call});",
        "const char *": f"const char *text = enter() ? cause() : {call}; leave(0); return text;",
    }[signature.result]
    if signature.operation == "Generate":  # also where the call never reaches Python
        body = f"if (done) *done = 0; {body}"
    return f"{signature.prototype} {{ {body} }}"
