"""The C source of the shared library: it starts Python and calls `capi`'s function pointers.

cffi's embedding would write most of this, but it returns 0, which is SUCCESS, when it cannot
start, and on Python 3.11 it can abort a process that already runs Python.
"""

import os
import re
import sys
from pathlib import Path
from string import Template

from ailia_py.compat.capi.exiting import EXITING
from ailia_py.compat.capi.signatures import SIGNATURES, Signature
from ailia_py.compat.capi.systems import SYSTEM

__all__ = ["source"]

# Python is not linked. Windows would look for its DLL only on PATH, and macOS would bind to our
# copy even in a host that has its own.
_IMPORTS = """
const char *Py_GetVersion(void)
int Py_IsInitialized(void)
void PyPreConfig_InitIsolatedConfig(PyPreConfig *)
PyStatus Py_PreInitialize(const PyPreConfig *)
void PyConfig_InitIsolatedConfig(PyConfig *)
PyStatus PyConfig_SetBytesString(PyConfig *, wchar_t **, const char *)
PyStatus Py_InitializeFromConfig(const PyConfig *)
void PyConfig_Clear(PyConfig *)
int PyStatus_Exception(PyStatus)
int PyRun_SimpleStringFlags(const char *, PyCompilerFlags *)
PyObject *PyRun_StringFlags(const char *, int, PyObject *, PyObject *, PyCompilerFlags *)
PyThreadState *PyEval_SaveThread(void)
void PyEval_RestoreThread(PyThreadState *)
PyGILState_STATE PyGILState_Ensure(void)
void PyGILState_Release(PyGILState_STATE)
int PyGILState_Check(void)
PyObject *PyDict_New(void)
PyObject *PyDict_GetItemString(PyObject *, const char *)
char *PyBytes_AsString(PyObject *)
void PyErr_Clear(void)
void Py_DecRef(PyObject *)
"""
_IMPORT_NAME = re.compile(r"(\w+)\(")

_SOURCE = Template(r"""
#define Py_NO_ENABLE_SHARED  /* or Microsoft's compiler would link Python */
#include <Python.h>

#ifdef _WIN32
#define AILIA_PY_EXPORT __declspec(dllexport)
#define LIBPYTHON $wide_libpython
#else
#define AILIA_PY_EXPORT __attribute__((visibility("default")))
#define LIBPYTHON $libpython
#endif
#include "ailia_llm.h"
$system
enum { HALT = $count };
static void *functions[HALT + 1];
static SHARED int connected, failure;
static char problem[2048];
static Semaphore started;
static struct {
$imports
} py;

static int start(void);
$exiting
static void fail(int status, const char *cause) {
    snprintf(problem, sizeof problem, "ailia-py could not start in %s: %s", $executable, cause);
    failure = status;
}

/* Several threads may come here at once; they find the same pointers. */
static void connect_to_capi(void) {
    PyGILState_STATE state = py.PyGILState_Ensure();
    PyObject *names = py.PyDict_New();
    const char *code = $connect;
    PyObject *ran = names ? py.PyRun_StringFlags(code, Py_file_input, names, names, NULL) : NULL;
    PyObject *cause = ran ? py.PyDict_GetItemString(names, "problem") : NULL;
    if (!ran) {
        py.PyErr_Clear();
        fail(AILIA_LLM_STATUS_OTHER_ERROR, "the import was interrupted");
    } else if (cause) {
        fail(AILIA_LLM_STATUS_OTHER_ERROR, py.PyBytes_AsString(cause));
    } else {
        PyObject *table = py.PyDict_GetItemString(names, "table");
        memcpy(functions, py.PyBytes_AsString(table), sizeof functions);
        connected = 1;
    }
    py.Py_DecRef(ran);
    py.Py_DecRef(names);
    py.PyGILState_Release(state);
}

static void initialize_python(void) {
    PyPreConfig early;
    PyConfig config;
    PyStatus status;
    /* Isolated: the host keeps its locale, its signals and its stdio. */
    py.PyPreConfig_InitIsolatedConfig(&early);
    early.utf8_mode = 1;
    status = py.Py_PreInitialize(&early);
    py.PyConfig_InitIsolatedConfig(&config);
    if (!py.PyStatus_Exception(status))  /* this is how Python finds a virtual environment */
        status = py.PyConfig_SetBytesString(&config, &config.executable, $executable);
    if (!py.PyStatus_Exception(status))
        status = py.Py_InitializeFromConfig(&config);
    py.PyConfig_Clear(&config);
    if (py.PyStatus_Exception(status))
        fail(AILIA_LLM_STATUS_OTHER_ERROR, status.err_msg ? status.err_msg : "Python exited");
}

/* Python's main thread is our own, because the caller's may be short-lived or short of stack. */
static void python_main_thread(void) {
    keeping_stream_modes(initialize_python);
    if (!failure) {
        py.PyRun_SimpleStringFlags($prepare, NULL);
        py.PyEval_SaveThread();
        connect_to_capi();
    }
    post_semaphore(&started);
    prepare_for_exit();
}

static int find_python(void) {
    static const char *names[] = {$import_names};
    void *found[sizeof names / sizeof *names];
    const char *cause = NULL;
    void *library = open_python(&cause);
    if (!library) {
        fail(AILIA_LLM_STATUS_OTHER_ERROR, cause);
        return 0;
    }
    int is_whole = 1;
    for (size_t index = 0; index < sizeof names / sizeof *names; index++)
        is_whole &= (found[index] = find_symbol(library, names[index])) != NULL;
    memcpy(&py, found, sizeof py);
    if (!is_whole || strncmp(py.Py_GetVersion(), "$version.", strlen("$version.")))
        fail(AILIA_LLM_STATUS_OTHER_ERROR, "the process runs another Python than $version");
    return !failure;
}

static void start_once(void) {
    stay_loaded();
    if (!find_python() || py.Py_IsInitialized())
        return;
    init_semaphore(&started);
    if (start_thread(python_main_thread))
        await_semaphore(&started, -1);
    else
        fail(AILIA_LLM_STATUS_THREAD_ERROR, "no thread could be created");
}

static int start(void) {
    once(start_once);
    if (!failure && !py.Py_IsInitialized())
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
# Ctrl-C would no longer end the host. On Windows, threads would get the host's small stack.
_PREPARE = Template("""
import signal, sys, threading
sys.path[:] = dict.fromkeys($folders + sys.path)
if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
if sys.platform == "win32":
    threading.stack_size(8 << 20)
    for stream in filter(None, [sys.stdout, sys.stderr]):
        stream.reconfigure(newline="")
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
    imports = _IMPORT_NAME.sub(r"(*\1)(", _IMPORTS).strip().splitlines()
    wide = memoryview(str(libpython).encode("utf-16-le", "surrogatepass")).cast("H")
    return _SOURCE.substitute(
        count=len(SIGNATURES),
        system=SYSTEM,
        exiting=EXITING,
        imports="\n".join(f"    {line};" for line in imports),
        import_names=", ".join(f'"{name}"' for name in _IMPORT_NAME.findall(_IMPORTS)),
        prepare=_c_string(_PREPARE.substitute(folders=ascii(folders))),
        connect=_c_string(connect),
        libpython=_c_string(libpython),
        wide_libpython=f"{{{', '.join(map(str, wide))}, 0}}",
        executable=_c_string(sys.executable),
        version=f"{sys.version_info.major}.{sys.version_info.minor}",
        exports="\n".join(_export(index, each) for index, each in enumerate(SIGNATURES)),
    )


def _c_string(text: str | Path) -> str:
    """In pieces, since Microsoft's compiler limits the length of each."""
    escapes = [f"\\{byte:03o}" for byte in os.fsencode(text)]
    pieces = ("".join(escapes[at : at + 500]) for at in range(0, len(escapes), 500))
    return " ".join(f'"{piece}"' for piece in pieces)


def _export(index: int, signature: Signature) -> str:
    types, names = (", ".join(each) for each in zip(*signature.parameters, strict=True))
    call = f"(({signature.result}(*)({types}))functions[{index}])({names})"
    body = {
        "void ": f"if (!enter()) {call}; leave(0);",
        "int ": f"int status = enter(); return leave(status ? status : {call});",
        "const char *": f"const char *text = enter() ? cause() : {call}; leave(0); return text;",
    }[signature.result]
    if signature.operation == "Generate":  # also where the call never reaches Python
        body = f"if (done) *done = 0; {body}"
    return f"AILIA_PY_EXPORT {signature.prototype} {{ {body} }}"
