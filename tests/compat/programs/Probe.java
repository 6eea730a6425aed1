import axip.ailia_llm.*;
import java.nio.charset.StandardCharsets;
import java.nio.file.*;
import java.util.Arrays;

/** Probe IMAGE: calls each entry point, and prints what came back as "name: values". */
public class Probe extends AiliaLLM {
    static final String TEXT = "日本語 𠮷 😀👨‍👩‍👧 é";
    long llm;

    static void show(String name, Object... values) {
        System.out.writeBytes((name + ": " + Arrays.deepToString(values) + "\n").getBytes(StandardCharsets.UTF_8));
    }

    static String decoded(byte[] text) {
        return new String(text, 0, text.length - 1, StandardCharsets.UTF_8);
    }

    int prompt(String content) {
        return ailiaLLMSetPrompt(llm, new AiliaLLMChatMessage[] {new AiliaLLMChatMessage("user", content)}, 1);
    }

    /** It reads a delta after the last Generate too, as the vendor's Kotlin apps do. */
    String deltas() {
        var bytes = new java.io.ByteArrayOutputStream();
        for (int[] done = {0}, size = {0}; done[0] == 0 && ailiaLLMGenerate(llm, done) == 0;) {
            ailiaLLMGetDeltaTextSize(llm, size);
            byte[] delta = new byte[size[0]];
            ailiaLLMGetDeltaText(llm, delta, delta.length);
            bytes.write(delta, 0, delta.length - 1);
        }
        return bytes.toString(StandardCharsets.UTF_8);
    }

    void setUp() {
        int[] one = {-1}, two = {-1};
        long[] handle = {0};
        String[] name = {null}, device = {null}, soc = {null};
        show("create", testJNI(), ailiaLLMCreate(handle));
        llm = handle[0];
        show("backends", ailiaLLMGetBackendCount(one), ailiaLLMGetBackendName(name, 1),
             ailiaLLMGetBackendDeviceName(device, 1), ailiaLLMGetQNNModelName(soc), one, name, device, soc);
        show("options", ailiaLLMSetBackend(llm, 1), ailiaLLMSetNumThreads(llm, 3), ailiaLLMSetQNNGraphSwitching(llm, 0),
             ailiaLLMSetSamplingParams(llm, 7, 0.5f, 0.25f, -2), ailiaLLMSetThinking(llm, 0));
        show("open", ailiaLLMOpenModelFileA(llm, TEXT + ".gguf", 100_000), ailiaLLMOpenMtpModelFileA(llm, "mtp.gguf", 2),
             ailiaLLMOpenMultimodalProjectorFileA(llm, "mmproj.gguf"));
        show("capabilities", ailiaLLMGetMultimodalCapabilities(llm, one, two), one, two);
        show("context", ailiaLLMGetContextSize(llm, one), one);
    }

    void text() {
        int[] one = {-1}, two = {-1};
        show("struct", prompt("struct " + TEXT), deltas());
        show("counts", ailiaLLMGetPromptTokenCount(llm, one), ailiaLLMGetTokenCount(llm, two, TEXT), one[0] > two[0], two[0] > 0);
        String tools = "[{\"type\": \"function\", \"function\": {\"name\": \"f\", \"description\": \"" + TEXT + "\"}}]";
        byte[] history = ("[{\"role\": \"user\", \"content\": \"json " + TEXT + "\"}]").getBytes(StandardCharsets.UTF_8);
        show("json", ailiaLLMSetTools(llm, tools), ailiaLLMSetPromptJson(llm, history), deltas(), ailiaLLMGetResponseJsonSize(llm, one));
        byte[] json = new byte[one[0]];
        show("response", ailiaLLMGetResponseJson(llm, json, json.length), decoded(json), ailiaLLMSetTools(llm, null));
        show("failure", prompt("fail"), ailiaLLMGetErrorDetail(llm));
    }

    void structs(byte[] png) {
        AiliaLLMMediaData[] media = {
            new AiliaLLMMediaData("image", "図😀.png", null, 0, 0),
            new AiliaLLMMediaData("image", "図😀.png", new byte[0], 0, 0),
            new AiliaLLMMediaData("image", null, png, 0, 0),
            new AiliaLLMMediaData("image", "", new byte[3 * 4 * 2], 4, 2),
        };
        AiliaLLMMultimodalChatMessage[] messages = {
            new AiliaLLMMultimodalChatMessage("system", "Be brief.", null),
            new AiliaLLMMultimodalChatMessage("user", "<__media__>".repeat(4) + "media", media),
        };
        show("media", ailiaLLMSetMultimodalPrompt(llm, messages, 2), deltas());
        var history = new AiliaLLMChatMessage[2001];
        Arrays.setAll(history, index -> new AiliaLLMChatMessage(index % 2 == 0 ? "user" : "assistant", "turn " + index));
        show("long", ailiaLLMSetPrompt(llm, history, history.length), deltas());
    }

    void misuse() {
        AiliaLLMChatMessage[] one = {new AiliaLLMChatMessage("user", "Hi")};
        byte[] small = {7};
        show("short", ailiaLLMGetResponseJson(llm, small, 1000), ailiaLLMGetResponseJson(llm, small, -1), small);
        show("misuse", ailiaLLMCreate(null), ailiaLLMCreate(new long[0]), ailiaLLMGenerate(llm, new int[0]),
             ailiaLLMGetDeltaText(llm, null, 9), ailiaLLMOpenModelFileA(llm, null, 0), ailiaLLMSetPromptJson(llm, null),
             ailiaLLMSetPrompt(llm, null, 1), ailiaLLMSetPrompt(llm, one, 2), ailiaLLMSetPrompt(llm, one, -1),
             ailiaLLMSetPrompt(llm, new AiliaLLMChatMessage[1], 1), prompt(null), prompt("cut\0short"));
        ailiaLLMDestroy(llm);
        show("destroyed", ailiaLLMSetThinking(llm, 0), ailiaLLMGetErrorDetail(0).isEmpty());
    }

    public static void main(String[] args) throws Exception {
        var probe = new Probe();
        probe.setUp();
        probe.text();
        probe.structs(Files.readAllBytes(Path.of(args[0])));
        probe.misuse();
    }
}
