"""The C source of what the shared library needs from Linux, macOS and Windows."""

__all__ = ["SYSTEM"]

SYSTEM = r"""
/* Importing PyTorch needs more stack than macOS and Windows give a thread. */
enum { STACK_BYTES = 16 << 20 };

#ifdef _WIN32
#include <windows.h>

typedef HANDLE Semaphore;
static void init_semaphore(Semaphore *it) { *it = CreateSemaphoreW(NULL, 0, MAXLONG, NULL); }
static void post_semaphore(Semaphore *it) { ReleaseSemaphore(*it, 1, NULL); }
static int await_semaphore(Semaphore *it, int seconds) {
    return WaitForSingleObject(*it, seconds < 0 ? INFINITE : 1000 * seconds) == WAIT_OBJECT_0;
}

/* Microsoft's C has no _Atomic without an option, but on x86 its volatile orders as much. */
#ifdef _MSC_VER
#define SHARED volatile
#else
#define SHARED _Atomic
#endif

static DWORD WINAPI run_thread(void *function) {
    ((void (*)(void))function)();
    return 0;
}

static int start_thread(void (*function)(void)) {
    DWORD flags = STACK_SIZE_PARAM_IS_A_RESERVATION;
    HANDLE thread = CreateThread(NULL, STACK_BYTES, run_thread, (void *)function, flags, NULL);
    return thread && CloseHandle(thread);
}

static BOOL CALLBACK run_once(INIT_ONCE *once, void *function, void **unused) {
    ((void (*)(void))function)();
    return TRUE;
}

static void once(void (*function)(void)) {
    static INIT_ONCE done = INIT_ONCE_STATIC_INIT;
    InitOnceExecuteOnce(&done, run_once, (void *)function, NULL);
}

/* Python cannot be unloaded, so FreeLibrary must leave this library in place. */
static void stay_loaded(void) {
    static const wchar_t here = 0;
    HMODULE self;
    DWORD flags = GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_PIN;
    GetModuleHandleExW(flags, &here, &self);
}

/* The host's own Python, if it has one, or else ours, with the DLLs that lie beside it. */
static void *open_python(const char **problem) {
    static const wchar_t path[] = LIBPYTHON;
    HMODULE python;
    *problem = "Python's DLL cannot be loaded";
    if (GetModuleHandleExW(0, wcsrchr(path, L'\\') + 1, &python))
        return python;
    return LoadLibraryExW(path, NULL, LOAD_WITH_ALTERED_SEARCH_PATH);
}

static void *find_symbol(void *library, const char *name) {
    return (void *)GetProcAddress(library, name);
}

/* Python makes the standard streams binary, in a C runtime that the host may share. */
static void keeping_stream_modes(void (*function)(void)) {
    static const DWORD streams[] = {STD_INPUT_HANDLE, STD_OUTPUT_HANDLE, STD_ERROR_HANDLE};
    int (*set_mode)(int, int) = find_symbol(GetModuleHandleW(L"ucrtbase.dll"), "_setmode");
    int modes[3], binary = 0x8000;
    for (int i = 0; i < 3; i++)
        if ((modes[i] = set_mode && GetStdHandle(streams[i]) ? set_mode(i, binary) : -1) != -1)
            set_mode(i, modes[i]);
    function();
    for (int i = 0; i < 3; i++)
        if (modes[i] != -1)
            set_mode(i, modes[i]);
}

#else
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <unistd.h>

#define SHARED _Atomic

#ifdef __APPLE__  /* which has no unnamed POSIX semaphores */
#include <dispatch/dispatch.h>

typedef dispatch_semaphore_t Semaphore;
static void init_semaphore(Semaphore *it) { *it = dispatch_semaphore_create(0); }
static void post_semaphore(Semaphore *it) { dispatch_semaphore_signal(*it); }
static int await_semaphore(Semaphore *it, int seconds) {
    dispatch_time_t deadline = dispatch_time(DISPATCH_TIME_NOW, seconds * NSEC_PER_SEC);
    return !dispatch_semaphore_wait(*it, seconds < 0 ? DISPATCH_TIME_FOREVER : deadline);
}
#else
#include <semaphore.h>

typedef sem_t Semaphore;
static void init_semaphore(Semaphore *it) { sem_init(it, 0, 0); }
static void post_semaphore(Semaphore *it) { sem_post(it); }
static int await_semaphore(Semaphore *it, int seconds) {
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += seconds;
    while (seconds < 0 ? sem_wait(it) : seconds ? sem_timedwait(it, &deadline) : sem_trywait(it))
        if (errno != EINTR)
            return 0;
    return 1;
}
#endif

static void *run_thread(void *function) {
    ((void (*)(void))function)();
    return NULL;
}

static int start_thread(void (*function)(void)) {
    pthread_t thread;
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    int failed = pthread_create(&thread, &attributes, run_thread, (void *)function);
    pthread_attr_destroy(&attributes);
    return !failed;
}

static void once(void (*function)(void)) {
    static pthread_once_t done = PTHREAD_ONCE_INIT;
    pthread_once(&done, function);
}

/* Python cannot be unloaded, so dlclose must leave this library in place. */
static void stay_loaded(void) {
    static const char here = 0;
    Dl_info self;
    if (dladdr(&here, &self))
        dlopen(self.dli_fname, RTLD_NOW | RTLD_NOLOAD | RTLD_NODELETE);
}

/* The host's own Python, if it has one, or else ours. Extension modules look for its symbols in
 * the global scope. */
static void *open_python(const char **problem) {
    static const char path[] = LIBPYTHON;
    void *python = dlopen(NULL, RTLD_NOW);
    if (dlsym(python, "Py_IsInitialized"))
        return python;
    python = dlopen(strrchr(path, '/') + 1, RTLD_NOW | RTLD_GLOBAL | RTLD_NOLOAD);
    python = python ? python : dlopen(path, RTLD_NOW | RTLD_GLOBAL);
    *problem = dlerror();
    return python;
}

static void *find_symbol(void *library, const char *name) { return dlsym(library, name); }
static void keeping_stream_modes(void (*function)(void)) { function(); }
#endif
"""
