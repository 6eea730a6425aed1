"""The C source that lets a host exit while another of its threads is inside a call.

`exit` runs PyTorch's static destructors, under the feet of the computing thread. So a handler
halts that thread first. Handlers run newest first, and PyTorch adds destructors as it loads and
works, so ours is registered again and again.

Windows ends the other threads before it runs a DLL's destructors. If one of them held the GIL,
PyTorch's would wait for it forever. They skip it once Python has ended, so they are told that.
A handler would not do there: Ctrl-C and `ExitProcess` run none.
"""

__all__ = ["EXITING"]

EXITING = r"""
#ifdef _WIN32
static const int exiting = 0;
static BOOLEAN (WINAPI *is_process_ending)(void);
static int is_python_alive(void) { return !is_process_ending() && py.Py_IsInitialized(); }

/* Replaces `Py_IsInitialized` in the table of what the module imports. */
static void redirect_import(char *module) {
    IMAGE_NT_HEADERS *headers = (void *)(module + ((IMAGE_DOS_HEADER *)module)->e_lfanew);
    IMAGE_DATA_DIRECTORY table = headers->OptionalHeader.DataDirectory[IMAGE_DIRECTORY_ENTRY_IAT];
    void **entry = (void **)(module + table.VirtualAddress);
    for (DWORD left = table.Size / sizeof *entry, protection; left--; entry++) {
        if (*entry != (void *)py.Py_IsInitialized)
            continue;
        if (VirtualProtect(entry, sizeof *entry, PAGE_READWRITE, &protection)) {
            *entry = (void *)is_python_alive;
            VirtualProtect(entry, sizeof *entry, protection, &protection);
        }
    }
}

static void prepare_for_exit(void) {
    static const wchar_t name[] = L"torch_python.dll";
    HMODULE torch;
    is_process_ending = find_symbol(GetModuleHandleW(L"ntdll.dll"), "RtlDllShutdownInProgress");
    while (!GetModuleHandleW(name) || !(torch = LoadLibraryW(name)))  /* which waits for its load */
        Sleep(100);
    redirect_import((char *)torch);
    Sleep(INFINITE);
}

static int leave(int status) { return status; }
static int enter(void) { return start(); }
#else

enum { HALT_SECONDS = 60, HOLD_SECONDS = 60, RENEW_MICROSECONDS = 20000 };

static _Atomic int calls, exiting, released;
static _Atomic pid_t caller;  /* a child of fork that made no call has no thread to halt */
static __thread int is_exiting_thread, renewing, hooked;
static Semaphore called, halted;
static pthread_t exiting_thread;

static void before_exit(const int *status);

#ifdef __APPLE__
#include <mach-o/dyld.h>
#include <mach/mach.h>

void _tlv_atexit(void (*)(void *), void *);

static double cpu_seconds(pthread_t thread) {
    thread_basic_info_data_t info = {0};
    mach_msg_type_number_t count = THREAD_BASIC_INFO_COUNT;
    thread_info(pthread_mach_thread_np(thread), THREAD_BASIC_INFO, (thread_info_t)&info, &count);
    return info.user_time.seconds + info.system_time.seconds
        + (info.user_time.microseconds + info.system_time.microseconds) * 1e-6;
}

/* Here a handler is not told the status. */
static void handler(void) { before_exit(NULL); }
static void renew_handler(void *unused) { atexit(handler); }
static void at_thread_exit(void (*function)(void *)) { _tlv_atexit(function, NULL); }

/* Each handler takes room for good, so one is added only behind a new library. */
static int is_renewal_due(void) {
    static uint32_t known, stable;
    uint32_t loaded = _dyld_image_count();
    stable = loaded == known ? stable + 1 : 0;
    known = loaded;
    return stable < 50;  /* a library is counted before its constructors have run */
}
#else
/* The C++ ABI's, for a handler that is told the status and can be withdrawn. */
int __cxa_atexit(void (*)(void *, int), void *, void *);
void __cxa_finalize(void *);
int __cxa_thread_atexit_impl(void (*)(void *), void *, void *) __attribute__((weak));
extern void *__dso_handle;

static double cpu_seconds(pthread_t thread) {
    clockid_t clock;
    struct timespec time = {0};
    if (!pthread_getcpuclockid(thread, &clock))
        clock_gettime(clock, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static void handler(void *unused, int status) { before_exit(&status); }

static void renew_handler(void *unused) {
    static char owner;
    renewing = 1;
    __cxa_finalize(&owner);
    renewing = 0;
    __cxa_atexit(handler, NULL, &owner);
}

static void at_thread_exit(void (*function)(void *)) {
    if (__cxa_thread_atexit_impl)
        __cxa_thread_atexit_impl(function, NULL, &__dso_handle);
}

static int is_renewal_due(void) { return 1; }
#endif

/* Whether the exiting thread waits for something. A mere delay would misjudge a busy machine. */
static int exit_rests_for_a_second(void) {
    double before = cpu_seconds(exiting_thread);
    sleep(1);
    return cpu_seconds(exiting_thread) - before < 0.002;
}

static void halt_computing(void) {
    ((void (*)(void))functions[HALT])();
    post_semaphore(&halted);
    for (int second = 0, rests = 0; second < HOLD_SECONDS && rests < 2; second++)
        rests = exit_rests_for_a_second() ? rests + 1 : 0;
    released = 1;
}

static void before_exit(const int *status) {
    if (renewing || caller != getpid() || exiting++)
        return;
    is_exiting_thread = 1;
    exiting_thread = pthread_self();
    if (!connected || !py.Py_IsInitialized()) {
        released = 1;
        return;
    }
    /* On a thread of its own, because a signal handler may exit from any place in this one. */
    PyThreadState *state = py.PyGILState_Check() ? py.PyEval_SaveThread() : NULL;
    int is_halted = start_thread(halt_computing) && await_semaphore(&halted, HALT_SECONDS);
    if (!is_halted && calls && status) {  /* the other handlers are lost, but not the status */
        fflush(NULL);
        _exit(*status);
    }
    if (state)
        py.PyEval_RestoreThread(state);
}

/* `exit` runs its own thread's destructors before any handler. */
static void hook_this_thread(void) {
    if (!hooked)
        at_thread_exit(renew_handler);
    hooked = 1;
}

__attribute__((constructor)) static void on_load(void) {
    init_semaphore(&called);
    init_semaphore(&halted);
    hook_this_thread();
}

/* Keeps the handler first, for an exit from a thread that we have never seen, as the JVM's is. */
static void prepare_for_exit(void) {
    for (int busy = 1; !exiting; usleep(RENEW_MICROSECONDS)) {
        if (!busy)
            await_semaphore(&called, -1);
        while (await_semaphore(&called, 0)) {}
        busy = calls;
        if (is_renewal_due())
            renew_handler(NULL);
    }
    for (;;)
        pause();
}

/* A worker that saw an error might end the process with a status of its own, so it is held.
 * If the exit comes to rest meanwhile, one of its handlers is probably joining that worker. */
static int leave(int status) {
    calls--;
    while (exiting && !is_exiting_thread && !released)
        usleep(RENEW_MICROSECONDS);
    return status;
}

static int enter(void) {
    caller = getpid();
    hook_this_thread();
    calls++;
    post_semaphore(&called);
    int status = exiting ? 0 : start();
    return exiting ? AILIA_LLM_STATUS_OTHER_ERROR : status;
}
#endif
"""
