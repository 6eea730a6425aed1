// Describes an image, passed in message structs, and prints the reply as it comes.
//
//   ailia-py build-c-library lib
//   c++ examples/cpp/describe_structs.cpp -Ilib -Llib -lailia_llm -Wl,-rpath,"$PWD/lib" -o describe
//   ./describe MODEL.gguf MMPROJ.gguf examples/shapes.png

#include <cstdlib>
#include <iostream>
#include <vector>

#include "ailia_llm.h"

int main(int argc, char **argv) {
    if (argc != 4) {
        std::cerr << "usage: " << argv[0] << " MODEL.gguf MMPROJ.gguf IMAGE\n";
        return 2;
    }
    AILIALLM *llm = nullptr;
    auto check = [&](int status) {
        if (status != AILIA_LLM_STATUS_SUCCESS) {
            std::cerr << ailiaLLMGetErrorDetail(llm) << " (status " << status << ")\n";
            std::exit(1);
        }
    };
    check(ailiaLLMCreate(&llm));
    check(ailiaLLMOpenModelFileA(llm, argv[1], 4096));
    check(ailiaLLMOpenMultimodalProjectorFileA(llm, argv[2]));
    check(ailiaLLMSetSamplingParams(llm, 40, 0.9f, 0.0f, 1234));

    AILIALLMMediaData image = {"image", argv[3], nullptr, 0, 0, 0};
    AILIALLMMultimodalChatMessage message = {"user", "<__media__>Describe this image.", &image, 1};
    check(ailiaLLMSetMultimodalPrompt(llm, &message, 1));

    for (int count = 0; count < 256; ++count) {
        unsigned int done, size;
        check(ailiaLLMGenerate(llm, &done));
        if (done) break;
        check(ailiaLLMGetDeltaTextSize(llm, &size));
        std::vector<char> delta(size);
        check(ailiaLLMGetDeltaText(llm, delta.data(), size));
        std::cout << delta.data() << std::flush;
    }
    std::cout << "\n";
    ailiaLLMDestroy(llm);
}
