// exits MODEL HOW MICROSECONDS: ends with status 42 while a worker is inside the library.

#include <atomic>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <thread>
#include <unistd.h>

#include "ailia_llm.h"

static std::atomic<int> tokens, stop;
static std::string how;

static void generate(AILIALLM *llm, const char *path) {
    int status = ailiaLLMOpenModelFileA(llm, path, 0);
    for (int round = 0; !status && !stop; round++) {
        std::string question = std::to_string(round) + ". Tell me a long story.";
        AILIALLMChatMessage message = {"user", question.c_str()};
        status = ailiaLLMSetPrompt(llm, &message, 1);
        for (unsigned int done = 0; !status && !done && !stop; tokens++)
            status = ailiaLLMGenerate(llm, &done);
    }
    if (status && how != "join") {  // as an app would, so the library must not let it come here
        std::fprintf(stderr, "%s\n", ailiaLLMGetErrorDetail(llm));
        _exit(1);
    }
}

static struct App {
    AILIALLM *llm;
    std::thread worker;

    ~App() {
        stop = 1;
        if (worker.joinable()) worker.join();
        ailiaLLMDestroy(llm);
        std::printf("the host's destructor ran");  // unflushed
    }
} app;

int main(int, char **argv) {
    how = argv[2];
    if (ailiaLLMCreate(&app.llm)) return 2;
    app.worker = std::thread(generate, app.llm, argv[1]);
    if (how != "join") app.worker.detach();
    while (how != "opening" && tokens < 2) usleep(1000);
    usleep(std::atoi(argv[3]));
    if (how == "thread") std::thread([] { std::exit(42); }).join();
    if (how == "signal") {
        std::signal(SIGTERM, [](int) { std::exit(42); });
        std::raise(SIGTERM);
    }
    return 42;
}
