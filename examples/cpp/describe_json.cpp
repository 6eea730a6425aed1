// Describes an image, passed in a JSON history, and prints the response JSON.
//
//   ailia-py build-c-library lib
//   c++ examples/cpp/describe_json.cpp -Ilib -Llib -lailia_llm -Wl,-rpath,"$PWD/lib" -o describe
//   ./describe MODEL.gguf MMPROJ.gguf examples/shapes.png

#include <cstdio>
#include <cstdlib>
#include <iostream>
#include <string>
#include <vector>

#include "ailia_llm.h"

static std::string json_string(const std::string &text) {
    std::string result = "\"";
    for (unsigned char byte : text) {
        char escaped[8];
        std::snprintf(escaped, sizeof escaped, "\\u%04x", byte);
        result += byte < ' ' || byte == '"' || byte == '\\' ? escaped : std::string(1, byte);
    }
    return result + "\"";
}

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

    std::string history = R"([{"role": "user", "content": [{"type": "image", "file_path": )" +
                          json_string(argv[3]) +
                          R"(}, {"type": "text", "text": "Describe this image."}]}])";
    check(ailiaLLMSetPromptJson(llm, history.c_str()));

    unsigned int done = 0, size;
    for (int count = 0; count < 256 && !done; ++count) check(ailiaLLMGenerate(llm, &done));
    check(ailiaLLMGetResponseJsonSize(llm, &size));
    std::vector<char> response(size);
    check(ailiaLLMGetResponseJson(llm, response.data(), size));
    std::cout << response.data() << "\n";
    ailiaLLMDestroy(llm);
}
