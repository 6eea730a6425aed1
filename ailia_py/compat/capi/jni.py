"""The C source of the JNI entry points, which Kotlin's and Java's `AiliaLLM` class declares.

Each converts its arguments and calls the C function of its name, so all checks are that function's:
an argument that cannot be used, such as an array that is too short, is passed on as NULL.
"""

from typing import NamedTuple

from ailia_py.compat.capi.signatures import HANDLE, SIGNATURES, Parameter, Signature

__all__ = ["jni_source"]

JNI_PREFIX = "Java_axip_ailia_1llm_AiliaLLM_"

_SOURCE = r"""
#include <jni.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include "ailia_llm.h"

#define STRING "Ljava/lang/String;"
#define JNI(function, ...) (*call->env)->function(call->env, ##__VA_ARGS__)

/* All that one call allocates. Arrays are copied, since pinning one would stall the collector. */
typedef struct Block { struct Block *next; char data[]; } Block;
typedef struct { JNIEnv *env; Block *blocks; int no_memory; } Call;

static void *allocate(Call *call, size_t size) {
    Block *block = calloc(1, sizeof *block + size);
    if (!block) {
        call->no_memory = 1;
        return NULL;
    }
    block->next = call->blocks;
    call->blocks = block;
    return block->data;
}

static void release(Call *call) {
    for (Block *next; call->blocks; call->blocks = next) {
        next = call->blocks->next;
        free(call->blocks);
    }
}

/* The wrapper throws; the native side never does. */
static int threw(Call *call) {
    if (!JNI(ExceptionCheck))
        return 0;
    JNI(ExceptionClear);
    return 1;
}

static jsize length(Call *call, jarray array) {
    return array ? JNI(GetArrayLength, array) : 0;
}

/* With a NUL after them. */
static char *read_bytes(Call *call, jbyteArray array) {
    char *bytes = array ? allocate(call, (size_t)length(call, array) + 1) : NULL;
    if (bytes)
        JNI(GetByteArrayRegion, array, 0, length(call, array), (jbyte *)bytes);
    return bytes;
}

/* A NUL inside would cut the text short, so it becomes a byte that is refused as not UTF-8. */
static char *read_utf8(Call *call, jbyteArray array) {
    char *text = read_bytes(call, array);
    if (text)
        for (jsize index = length(call, array) - 1; index >= 0; index--)
            text[index] = text[index] ? text[index] : '\xff';
    return text;
}

/* Strings go through Java's own codec: JNI's modified UTF-8 spells an emoji as two surrogates. */
static char *read_string(Call *call, jstring string) {
    if (!string)
        return NULL;
    jclass class = JNI(GetObjectClass, string);
    jmethodID encode = JNI(GetMethodID, class, "getBytes", "(" STRING ")[B");
    jstring codec = JNI(NewStringUTF, "UTF-8");
    jbyteArray bytes = codec ? JNI(CallObjectMethod, string, encode, codec) : NULL;
    call->no_memory |= threw(call);
    char *text = read_utf8(call, bytes);
    JNI(DeleteLocalRef, bytes);
    JNI(DeleteLocalRef, codec);
    JNI(DeleteLocalRef, class);
    return text;
}

static jstring new_string(Call *call, const char *text) {
    jclass class = JNI(FindClass, "java/lang/String");
    jmethodID decode = JNI(GetMethodID, class, "<init>", "([B" STRING ")V");
    jstring codec = JNI(NewStringUTF, "UTF-8");
    jbyteArray bytes = codec ? JNI(NewByteArray, strlen(text)) : NULL;
    if (bytes)
        JNI(SetByteArrayRegion, bytes, 0, strlen(text), (const jbyte *)text);
    jstring string = bytes ? JNI(NewObject, class, decode, bytes, codec) : NULL;
    return threw(call) ? NULL : string;
}

/* NULL if an older wrapper's class lacks it. */
static jfieldID field(Call *call, jobject object, const char *name, const char *descriptor) {
    if (!object)
        return NULL;
    jclass class = JNI(GetObjectClass, object);
    jfieldID found = JNI(GetFieldID, class, name, descriptor);
    threw(call);
    JNI(DeleteLocalRef, class);
    return found;
}

static jobject object_field(Call *call, jobject object, const char *name, const char *descriptor) {
    jfieldID found = field(call, object, name, descriptor);
    return found ? JNI(GetObjectField, object, found) : NULL;
}

static jint int_field(Call *call, jobject object, const char *name) {
    jfieldID found = field(call, object, name, "I");
    return found ? JNI(GetIntField, object, found) : 0;
}

static char *string_field(Call *call, jobject object, const char *name) {
    return read_string(call, object_field(call, object, name, STRING));
}

/* The first `count` objects as structs. Each has a frame, or a long history would pile up
 * local references. */
static void *read_array(Call *call, jobjectArray array, jint count, size_t size,
                        void (*read)(Call *, jobject, void *)) {
    if (!array || count < 0 || count > length(call, array))
        return NULL;
    char *structs = allocate(call, count * size);
    for (jint index = 0; index < count && !call->no_memory; index++) {
        if (JNI(PushLocalFrame, 16)) {
            call->no_memory = threw(call) | 1;
            break;
        }
        read(call, JNI(GetObjectArrayElement, array, index), structs + index * size);
        JNI(PopLocalFrame, NULL);
    }
    return structs;
}

static void read_AILIALLMMediaData(Call *call, jobject object, void *target) {
    jbyteArray data = object_field(call, object, "data", "[B");
    *(AILIALLMMediaData *)target = (AILIALLMMediaData){
        string_field(call, object, "mediaType"),
        string_field(call, object, "filePath"),
        length(call, data) ? (unsigned char *)read_bytes(call, data) : NULL,
        length(call, data),  /* the field dataSize is often left at 0 */
        int_field(call, object, "width"),
        int_field(call, object, "height"),
    };
}

static void read_AILIALLMChatMessage(Call *call, jobject object, void *target) {
    *(AILIALLMChatMessage *)target = (AILIALLMChatMessage){
        string_field(call, object, "role"),
        string_field(call, object, "content"),
    };
}

static void read_AILIALLMMultimodalChatMessage(Call *call, jobject object, void *target) {
    jobjectArray media =
        object_field(call, object, "mediaData", "[Laxip/ailia_llm/AiliaLLMMediaData;");
    jsize count = length(call, media);
    *(AILIALLMMultimodalChatMessage *)target = (AILIALLMMultimodalChatMessage){
        string_field(call, object, "role"),
        string_field(call, object, "content"),
        read_array(call, media, count, sizeof(AILIALLMMediaData), read_AILIALLMMediaData),
        count,
    };
}
"""


class _Conversion(NamedTuple):
    """C text in which `@` is the Java argument, and `@_` a variable of its own."""

    java_type: str
    argument: str
    before: str = ""
    after: str = ""


def _output(java_type: str, c_type: str, after: str) -> _Conversion:
    return _Conversion(java_type, "length(call, @) ? &@_ : NULL", f"{c_type}@_ = 0;", after)


def _messages(struct: str) -> _Conversion:
    read = f"read_array(call, @, message_cnt, sizeof({struct}), read_{struct})"
    return _Conversion("jobjectArray", "@_", f"{struct} *@_ = {read};")


# By a parameter's name, or else by its type.
_CONVERSIONS = {
    HANDLE: _Conversion("jlong", f"({HANDLE})(intptr_t)@"),
    "unsigned int ": _Conversion("jint", "@"),
    "float ": _Conversion("jfloat", "@"),
    "const char *": _Conversion("jstring", "@_", "char *@_ = read_string(call, @);"),
    "messages_json": _Conversion("jbyteArray", "@_", "char *@_ = read_utf8(call, @);"),
    "const AILIALLMChatMessage *": _messages("AILIALLMChatMessage"),
    "const AILIALLMMultimodalChatMessage *": _messages("AILIALLMMultimodalChatMessage"),
    "unsigned int *": _output(
        "jintArray",
        "unsigned int ",
        "if (length(call, @)) JNI(SetIntArrayRegion, @, 0, 1, (jint *)&@_);",
    ),
    "struct AILIALLM **": _output(
        "jlongArray", HANDLE, "if (@_) JNI(SetLongArrayRegion, @, 0, 1, &(jlong){(intptr_t)@_});"
    ),
    "const char **": _output(
        "jobjectArray",
        "const char *",
        "if (@_) JNI(SetObjectArrayElement, @, 0, new_string(call, @_));",
    ),
    "char *": _Conversion(
        "jbyteArray",
        "@_",
        "buf_size = buf_size < 0 ? 0 : buf_size < length(call, @) ? buf_size : length(call, @);"
        " char *@_ = @ ? allocate(call, buf_size) : NULL;",
        "if (!result) JNI(SetByteArrayRegion, @, 0, buf_size, (jbyte *)@_);",
    ),
}
_RESULTS = {  # the Java type, and the statements that make the call and return
    "int ": (
        "jint",
        "int result = call->no_memory ? AILIA_LLM_STATUS_MEMORY_INSUFFICIENT : {};",
        "return result;",
    ),
    "void ": ("void", "{};", ""),
    "const char *": ("jstring", "jstring result = new_string(call, {});", "return result;"),
}


def jni_source() -> str:
    declared = (
        each
        for each in SIGNATURES
        if not each.name.endswith("FileW") and each.operation != "GetGeneratedTokenCount"
    )
    # The class calls this one as it loads, which is too early to start Python.
    probe = f"JNIEXPORT jint JNICALL {JNI_PREFIX}testJNI(JNIEnv *env, jclass class) {{ return 0; }}"
    return "\n".join([_SOURCE, probe, *map(_entry_point, declared)])


def _conversion(parameter: Parameter) -> _Conversion:
    found = _CONVERSIONS.get(parameter.name) or _CONVERSIONS[parameter.type]
    return _Conversion(*(text.replace("@", parameter.name) for text in found))


def _entry_point(signature: Signature) -> str:
    conversions = list(map(_conversion, signature.parameters))
    java_type, invoke, give = _RESULTS[signature.result]
    parameters = ", ".join(
        f"{conversion.java_type} {parameter.name}"
        for conversion, parameter in zip(conversions, signature.parameters, strict=True)
    )
    statements = [
        "Call *call = &(Call){jni};",
        *(each.before for each in conversions),
        invoke.format(f"{signature.name}({', '.join(each.argument for each in conversions)})"),
        *(each.after for each in conversions),
        "release(call);",
        give,
    ]
    return (
        f"JNIEXPORT {java_type} JNICALL {JNI_PREFIX}{signature.name}"
        f"(JNIEnv *jni, jobject self, {parameters}) {{\n"
        + "".join(f"    {statement}\n" for statement in statements if statement)
        + "}\n"
    )
