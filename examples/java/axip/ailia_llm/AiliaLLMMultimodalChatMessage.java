package axip.ailia_llm;

public record AiliaLLMMultimodalChatMessage(String role, String content, AiliaLLMMediaData[] mediaData) {}
