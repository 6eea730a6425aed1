"""The C source that lets a host exit while another of its threads is inside a call.

`exit` runs PyTorch's static destructors, under the feet of the computing thread. So a handler
halts that thread first. Handlers run newest first, and PyTorch adds destructors as it loads and
works, so ours is registered again and again.
"""

__all__ = ["EXITING"]

EXITING = r"""
/* The C++ ABI's, for a handler that is told the status and can be withdrawn. */
int __cxa_atexit(void (*)(void *, int), void *, void *);
void __cxa_finalize(void *);
int __cxa_thread_atexit_impl(void (*)(void *), void *, void *) __attribute__((weak));
extern void *__dso_handle;

enum { HALT_SECONDS = 60, HOLD_SECONDS = 60, RENEW_MICROSECONDS = 20000 };

static _Atomic int calls, exiting, released;
static _Atomic pid_t caller;  /* a child of fork that made no call has no thread to halt */
static __thread int is_exiting_thread, renewing, hooked;
static sem_t called, halted;
static clockid_t exiting_clock;

/* Whether the exiting thread waits for something. A mere delay would misjudge a busy machine. */
static int exit_rests_for_a_second(void) {
    struct timespec before = {0}, after = {0};
    clock_gettime(exiting_clock, &before);
    sleep(1);
    clock_gettime(exiting_clock, &after);
    return after.tv_sec - before.tv_sec + (after.tv_nsec - before.tv_nsec) * 1e-9 < 0.002;
}

static void *halt_computing(void *unused) {
    ((void (*)(void))functions[HALT])();
    sem_post(&halted);
    for (int second = 0, rests = 0; second < HOLD_SECONDS && rests < 2; second++)
        rests = exit_rests_for_a_second() ? rests + 1 : 0;
    released = 1;
    return unused;
}

static void before_exit(void *unused, int status) {
    pthread_t thread;
    struct timespec deadline;
    if (renewing || caller != getpid() || exiting++)
        return;
    is_exiting_thread = 1;
    pthread_getcpuclockid(pthread_self(), &exiting_clock);
    if (!connected || !Py_IsInitialized()) {
        released = 1;
        return;
    }
    /* On a thread of its own, because a signal handler may exit from any place in this one. */
    PyThreadState *state = PyGILState_Check() ? PyEval_SaveThread() : NULL;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += HALT_SECONDS;
    int failed = pthread_create(&thread, NULL, halt_computing, NULL);
    while (!failed && sem_timedwait(&halted, &deadline))
        failed = errno != EINTR;
    if (failed && calls) {  /* the other handlers are lost, but not the status */
        fflush(NULL);
        _exit(status);
    }
    if (state)
        PyEval_RestoreThread(state);
}

static void renew_handler(void *unused) {
    static char owner;
    renewing = 1;
    __cxa_finalize(&owner);
    renewing = 0;
    __cxa_atexit(before_exit, NULL, &owner);
}

/* `exit` runs its own thread's destructors before any handler. */
static void hook_this_thread(void) {
    if (!hooked && __cxa_thread_atexit_impl)
        __cxa_thread_atexit_impl(renew_handler, NULL, &__dso_handle);
    hooked = 1;
}

__attribute__((constructor)) static void on_load(void) {
    sem_init(&called, 0, 0);
    sem_init(&halted, 0, 0);
    hook_this_thread();
}

/* For an exit from a thread that we have never seen, such as the JVM's own. */
static void keep_handler_first(void) {
    for (int busy = 1; !exiting; usleep(RENEW_MICROSECONDS)) {
        while (!busy && sem_wait(&called)) {}
        while (!sem_trywait(&called)) {}
        busy = calls;
        renew_handler(NULL);
    }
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
    sem_post(&called);
    int status = exiting ? 0 : start();
    return exiting ? AILIA_LLM_STATUS_OTHER_ERROR : status;
}
"""
