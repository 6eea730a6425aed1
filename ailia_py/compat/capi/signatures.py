"""The 32 functions. `capi`, the shared library and its header are all made from this table."""

from typing import NamedTuple

__all__ = ["HANDLE", "PREFIX", "SIGNATURES", "Parameter", "Signature"]

PREFIX = "ailiaLLM"
HANDLE = "struct AILIALLM *"

# Name, parameters and the header's comment. H is the handle; `A|W` is a narrow and a wide twin.
_TABLE = """
GetBackendCount(uint *env_count) The CPU and each CUDA device.
GetBackendName(const char **env, uint env_idx) "CPU" or "CUDA". The library owns the string.
GetBackendDeviceName(const char **name, uint env_idx) The library owns the string.
GetQNNModelName(const char **model_name) Always UNIMPLEMENTED: there is no QNN backend.
Create(struct AILIALLM **llm) A new handle, for one thread at a time.
Destroy(H) Frees the handle and its model. NULL does nothing.
SetBackend(H, uint backend_idx) Before the model. Unset: CUDA where present, else the CPU.
SetNumThreads(H, uint n_threads) Before the model. 0 is automatic.
SetQNNGraphSwitching(H, uint enabled) Before the model. 0 succeeds, 1 is UNIMPLEMENTED.
OpenModelFileA|W(H, PATH path, uint n_ctx) A GGUF file. n_ctx 0 is the model's own length.
OpenMtpModelFileA|W(H, PATH path, uint n_draft) After the model, before a prompt. n_draft >= 1.
OpenMultimodalProjectorFileA|W(H, PATH mmproj_path) After the model.
GetMultimodalCapabilities(H, uint *vision_support, uint *audio_support) Needs a projector.
GetContextSize(H, uint *context_size) In tokens.
SetSamplingParams(H, uint top_k, float top_p, float temp, uint dist) Defaults 40, 0.9, 0.4, 1234.
SetThinking(H, uint enable) For the next prompt. Off by default.
SetTools(H, const char *tools_json) An OpenAI-style array. NULL, "" and "[]" clear it.
SetPrompt(H, const AILIALLMChatMessage *message, uint message_cnt) The whole history; no tools.
SetMultimodalPrompt(H, const AILIALLMMultimodalChatMessage *message, uint message_cnt) With media.
SetPromptJson(H, const char *messages_json) The whole history, with media, calls and results.
Generate(H, uint *done) One token. *done = 1 brings no new text.
GetDeltaTextSize(H, uint *buf_size) In bytes, NUL included.
GetDeltaText(H, char *text, uint buf_size) The latest token, which may be part of a character.
GetResponseJsonSize(H, uint *buf_size) In bytes, NUL included.
GetResponseJson(H, char *json, uint buf_size) The reply so far, as a message for the history.
GetTokenCount(H, uint *cnt, const char *text) Without BOS.
GetPromptTokenCount(H, uint *cnt) With the template, BOS and media.
GetGeneratedTokenCount(H, uint *cnt) Without the stop token.
GetErrorDetail(H) Why a call failed. Valid until the next open, prompt, Generate or Destroy.
"""
_RESULTS = {"Destroy": "void ", "GetErrorDetail": "const char *"}
_PATHS = {"A": "const char *", "W": "const wchar_t *"}


class Parameter(NamedTuple):
    type: str  # ends in a space or a star, so that the name can follow
    name: str


class Signature(NamedTuple):
    name: str
    operation: str  # the name without the prefix, A or W
    result: str
    parameters: tuple[Parameter, ...]
    comment: str

    @property
    def prototype(self) -> str:
        return f"{self.result}{self.name}({', '.join(map(''.join, self.parameters))})"


def _parameter(text: str) -> Parameter:
    name = text.split()[-1].lstrip("*")
    return Parameter(text.removesuffix(name).replace("uint", "unsigned int"), name)


def _signatures(row: str) -> list[Signature]:
    head, rest = row.split("(", 1)
    listed, comment = rest.split(") ", 1)
    listed = f"{HANDLE}llm{listed[1:]}" if listed.startswith("H") else listed
    operation = head.removesuffix("A|W")
    return [
        Signature(
            PREFIX + operation + suffix,
            operation,
            _RESULTS.get(operation, "int "),
            tuple(map(_parameter, listed.replace("PATH ", path).split(", "))),
            comment,
        )
        for suffix, path in (_PATHS if head != operation else {"": ""}).items()
    ]


SIGNATURES = tuple(each for row in _TABLE.strip().splitlines() for each in _signatures(row))
