// One round of tool use, which asks again if memory runs out. With the script it needs no model:
//
//   ailia-py exec c++ examples/cpp/tool_round.cpp -lailia_llm -o tool_round
//   AILIA_PY_SCRIPT=examples/tool_round.jsonl ailia-py exec ./tool_round MODEL.gguf

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>

#include "ailia_llm.h"

static const char *TOOLS = R"([{"type": "function", "function": {"name": "lookup_stock",
  "description": "Look up how many items of a product are in stock.",
  "parameters": {"type": "object", "properties": {"sku": {"type": "string"}}, "required": ["sku"]}}}])";

static AILIALLM *llm;

static void check(int status) {
    if (status != AILIA_LLM_STATUS_SUCCESS) {
        std::fprintf(stderr, "%s (status %d)\n", ailiaLLMGetErrorDetail(llm), status);
        std::exit(1);
    }
}

static int generate(const std::string &history) {
    int status = ailiaLLMSetPromptJson(llm, ("[" + history + "]").c_str());
    for (unsigned int done = 0; !status && !done;) status = ailiaLLMGenerate(llm, &done);
    return status;
}

static std::string ask(const std::string &history) {
    int status = generate(history);
    if (status == AILIA_LLM_STATUS_MEMORY_INSUFFICIENT) {
        std::printf("Asking again after: %s (status %d)\n", ailiaLLMGetErrorDetail(llm), status);
        status = generate(history);
    }
    check(status);
    unsigned int size;
    check(ailiaLLMGetResponseJsonSize(llm, &size));
    std::string reply(size, '\0');
    check(ailiaLLMGetResponseJson(llm, &reply[0], size));
    return reply.c_str();
}

// The word after `key`, or "". An app would use its JSON library.
static std::string value(const std::string &json, const char *key) {
    size_t found = json.find(key);
    if (found == std::string::npos) return "";
    const char *start = json.c_str() + found + std::strlen(key);
    start += std::strspn(start, "\\\": ");
    return std::string(start, std::strcspn(start, "\\\""));
}

int main(int argc, char **argv) {
    if (argc != 2) {
        std::fprintf(stderr, "usage: %s MODEL.gguf\n", argv[0]);
        return 2;
    }
    check(ailiaLLMCreate(&llm));
    check(ailiaLLMOpenModelFileA(llm, argv[1], 4096));
    check(ailiaLLMSetSamplingParams(llm, 40, 0.9f, 0.0f, 1234));
    check(ailiaLLMSetTools(llm, TOOLS));

    std::string history = R"({"role": "user", "content": "How many DEMO-1 items are in stock?"})";
    std::string reply = ask(history), id = value(reply, "\"id\"");
    if (!id.empty()) {
        std::string sku = value(reply, "sku"), count = sku == "DEMO-1" ? "12" : "0";
        std::printf("lookup_stock(%s) = %s\n", sku.c_str(), count.c_str());
        reply = ask(history + "," + reply + R"(, {"role": "tool", "tool_call_id": ")" + id +
                    R"(", "content": ")" + count + "\"}");
    }
    std::puts(reply.c_str());
    ailiaLLMDestroy(llm);
}
