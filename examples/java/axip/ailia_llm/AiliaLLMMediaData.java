package axip.ailia_llm;

/** An "image" or "audio": a path, a file's bytes, or raw RGB with its width and height. */
public record AiliaLLMMediaData(String mediaType, String filePath, byte[] data, int width, int height) {}
