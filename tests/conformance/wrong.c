/* An ailia library with one fault, chosen by -DFAULT. All else comes from the one it links to. */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>
#include "ailia_llm.h"

#define REAL(name) ((__typeof__(&ailiaLLM##name))dlsym(RTLD_NEXT, "ailiaLLM" #name))

#if defined(repeats_the_last_token)
static __thread char last[256];

int ailiaLLMGenerate(struct AILIALLM *llm, unsigned int *done) {
    int status = REAL(Generate)(llm, done);
    if (!status && !*done) REAL(GetDeltaText)(llm, last, sizeof last);
    return status;
}

int ailiaLLMGetDeltaTextSize(struct AILIALLM *llm, unsigned int *size) {
    int status = REAL(GetDeltaTextSize)(llm, size);
    if (!status && *size == 1) *size += strlen(last);
    return status;
}

int ailiaLLMGetDeltaText(struct AILIALLM *llm, char *text, unsigned int size) {
    int status = REAL(GetDeltaText)(llm, text, size);
    if (!status && !*text) snprintf(text, size, "%s", last);
    return status;
}

#elif defined(forgets_context_full)
int ailiaLLMGenerate(struct AILIALLM *llm, unsigned int *done) {
    unsigned int count;
    int status = REAL(Generate)(llm, done);
    if (status == AILIA_LLM_STATUS_CONTEXT_FULL && REAL(GetPromptTokenCount)(llm, &count))
        return AILIA_LLM_STATUS_INVALID_STATE;
    return status;
}

#elif defined(does_not_count_the_nul)
int ailiaLLMGetResponseJsonSize(struct AILIALLM *llm, unsigned int *size) {
    int status = REAL(GetResponseJsonSize)(llm, size);
    if (!status) --*size;
    return status;
}

int ailiaLLMGetResponseJson(struct AILIALLM *llm, char *json, unsigned int size) {
    return REAL(GetResponseJson)(llm, json, size + 1);
}

#elif defined(says_done_with_255)
int ailiaLLMGenerate(struct AILIALLM *llm, unsigned int *done) {
    int status = REAL(Generate)(llm, done);
    if (!status) *done *= 255;
    return status;
}

#elif defined(keeps_tools_after_null)
int ailiaLLMSetTools(struct AILIALLM *llm, const char *json) {
    return json ? REAL(SetTools)(llm, json) : 0;
}

#elif defined(crashes_and_hangs)
const char *ailiaLLMGetErrorDetail(struct AILIALLM *llm) {
    if (!llm) {
        fputs("last words\n", stderr);
        return *(const char *volatile *)llm;
    }
    return REAL(GetErrorDetail)(llm);
}

int ailiaLLMSetQNNGraphSwitching(struct AILIALLM *llm, unsigned int enabled) {
    for (;;) pause();
}
#endif
