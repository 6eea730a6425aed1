package axip.ailia_llm;

/** The 29 JNI entry points. The library finds them, and the messages' fields, by these names. */
public class AiliaLLM {
    static {
        System.loadLibrary("ailia_llm");
    }

    public static native int testJNI();
    public static native int ailiaLLMCreate(long[] llm);
    public static native int ailiaLLMGetBackendCount(int[] count);
    public static native int ailiaLLMGetBackendName(String[] name, int index);
    public static native int ailiaLLMGetBackendDeviceName(String[] name, int index);
    public static native int ailiaLLMGetQNNModelName(String[] name);

    public native void ailiaLLMDestroy(long llm);
    public native int ailiaLLMSetBackend(long llm, int index);
    public native int ailiaLLMSetNumThreads(long llm, int count);
    public native int ailiaLLMSetQNNGraphSwitching(long llm, int enabled);
    public native int ailiaLLMOpenModelFileA(long llm, String path, int contextSize);
    public native int ailiaLLMOpenMtpModelFileA(long llm, String path, int drafts);
    public native int ailiaLLMOpenMultimodalProjectorFileA(long llm, String path);
    public native int ailiaLLMGetMultimodalCapabilities(long llm, int[] vision, int[] audio);
    public native int ailiaLLMGetContextSize(long llm, int[] size);
    public native int ailiaLLMSetSamplingParams(long llm, int topK, float topP, float temp, int seed);
    public native int ailiaLLMSetThinking(long llm, int enable);
    public native int ailiaLLMSetTools(long llm, String json);
    public native int ailiaLLMSetPrompt(long llm, AiliaLLMChatMessage[] messages, int count);
    public native int ailiaLLMSetMultimodalPrompt(long llm, AiliaLLMMultimodalChatMessage[] messages, int count);
    public native int ailiaLLMSetPromptJson(long llm, byte[] utf8);
    public native int ailiaLLMGenerate(long llm, int[] done);
    public native int ailiaLLMGetDeltaTextSize(long llm, int[] size);
    public native int ailiaLLMGetDeltaText(long llm, byte[] utf8, int size);
    public native int ailiaLLMGetResponseJsonSize(long llm, int[] size);
    public native int ailiaLLMGetResponseJson(long llm, byte[] utf8, int size);
    public native int ailiaLLMGetTokenCount(long llm, int[] count, String text);
    public native int ailiaLLMGetPromptTokenCount(long llm, int[] count);
    public native String ailiaLLMGetErrorDetail(long llm);
}
