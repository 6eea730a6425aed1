import axip.ailia_llm.AiliaLLM;
import java.nio.charset.StandardCharsets;

/** One handle with an open model, which decodes greedily. */
class Model extends AiliaLLM implements AutoCloseable {
    static class Failure extends RuntimeException {
        final int status;

        Failure(String detail, int status) {
            super(detail + " (status " + status + ")");
            this.status = status;
        }
    }

    final long handle;

    Model(String path) {
        long[] created = {0};
        check(ailiaLLMCreate(created));
        handle = created[0];
        check(ailiaLLMOpenModelFileA(handle, path, 4096));
        check(ailiaLLMSetSamplingParams(handle, 40, 0.9f, 0f, 1234));
    }

    void check(int status) {
        if (status != 0) throw new Failure(ailiaLLMGetErrorDetail(handle), status);
    }

    /** The next token's bytes and a NUL; null when the reply is done. They may be part of a character. */
    byte[] nextDelta() {
        int[] done = {0}, size = {0};
        check(ailiaLLMGenerate(handle, done));
        if (done[0] != 0) return null;
        check(ailiaLLMGetDeltaTextSize(handle, size));
        byte[] text = new byte[size[0]];
        check(ailiaLLMGetDeltaText(handle, text, text.length));
        return text;
    }

    /** Generates the rest of the reply, and returns its JSON. */
    String response() {
        while (nextDelta() != null) {}
        int[] size = {0};
        check(ailiaLLMGetResponseJsonSize(handle, size));
        byte[] json = new byte[size[0]];
        check(ailiaLLMGetResponseJson(handle, json, json.length));
        return new String(json, 0, json.length - 1, StandardCharsets.UTF_8);
    }

    @Override
    public void close() {
        ailiaLLMDestroy(handle);
    }
}
