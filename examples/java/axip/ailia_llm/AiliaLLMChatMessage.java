package axip.ailia_llm;

public record AiliaLLMChatMessage(String role, String content) {}
