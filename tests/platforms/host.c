/* A program for any system. It chats on a thread with a small stack, with the files of the current
 * folder, and then ends with status 42 while that thread is inside the library. */

#include <stdio.h>
#include <stdlib.h>
#include "ailia_llm.h"

#ifdef _WIN32
#include <windows.h>
#define rest() Sleep(1)
#define set_variable(name, value) SetEnvironmentVariableA(name, value)
#define PICTURE (GetACP() == 1252 ? "caf\xe9.png" : "caf\xc3\xa9.png")
#else
#include <pthread.h>
#include <unistd.h>
#define rest() usleep(1000)
#define set_variable(name, value) setenv(name, value, 1)
#define PICTURE "caf\xc3\xa9.png"
#endif

enum { STACK_BYTES = 256 << 10 };

static struct AILIALLM *llm;
static volatile int replies;

static void check(int status) {
    if (status) {
        fprintf(stderr, "status %d: %s\n", status, ailiaLLMGetErrorDetail(llm));
        exit(1);
    }
}

static void reply(int is_shown) {
    AILIALLMMediaData picture = {"image", PICTURE};
    AILIALLMMultimodalChatMessage message = {"user", "<__media__>Describe this image.", &picture, 1};
    char delta[256];
    check(ailiaLLMSetMultimodalPrompt(llm, &message, 1));
    for (unsigned int done = 0; !done;) {
        check(ailiaLLMGenerate(llm, &done));
        check(ailiaLLMGetDeltaText(llm, delta, sizeof delta));
        if (is_shown)
            fputs(delta, stdout);
    }
}

static void chat(void) {
    unsigned int backends;
    check(ailiaLLMGetBackendCount(&backends));
    set_variable("AILIA_PY_TRACE", "trace.jsonl");  /* after Python has copied the variables */
    check(ailiaLLMCreate(&llm));
    check(ailiaLLMSetNumThreads(llm, 2));
    check(ailiaLLMOpenModelFileW(llm, L"\x30e2\x30c7\x30eb 1.gguf", 0));
    check(ailiaLLMOpenMultimodalProjectorFileA(llm, "\xe7\x9b\xae.gguf"));
    for (;; replies++)
        reply(!replies);
}

#ifdef _WIN32
static DWORD WINAPI work(void *unused) { chat(); return 0; }
static void start_worker(void) {
    CreateThread(NULL, STACK_BYTES, work, NULL, STACK_SIZE_PARAM_IS_A_RESERVATION, NULL);
}

/* The exit may end a thread while it runs Python. This makes sure that it does. */
static DWORD WINAPI take_gil(void *python) {
    return GetProcAddress(GetModuleHandleA(python), "PyGILState_Ensure")();
}
static void lose_gil(char *python) {
    WaitForSingleObject(CreateThread(NULL, 0, take_gil, python, 0, NULL), INFINITE);
}
#else
static void *work(void *unused) { chat(); return NULL; }
static void start_worker(void) {
    pthread_t thread;
    pthread_attr_t small;
    pthread_attr_init(&small);
    pthread_attr_setstacksize(&small, STACK_BYTES);
    pthread_create(&thread, &small, work, NULL);
}
static void lose_gil(char *python) {}
#endif

static void at_exit(void) { printf("\nthe host's handler ran\n"); }

int main(int count, char **arguments) {
    atexit(at_exit);
    start_worker();
    while (replies < 2)
        rest();
    lose_gil(arguments[1]);
    return 42;
}
