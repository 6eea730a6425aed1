// One round of tool use, which asks again if memory runs out. With the script it needs no model:
//
//   javac -sourcepath examples/java -d classes examples/java/ToolRound.java
//   AILIA_PY_SCRIPT=examples/tool_round.jsonl ailia-py exec java -cp classes ToolRound MODEL.gguf

import java.nio.charset.StandardCharsets;
import java.util.regex.Matcher;
import java.util.regex.Pattern;

public class ToolRound {
    static final int MEMORY_INSUFFICIENT = -5;
    static final String TOOLS = """
        [{"type": "function", "function": {"name": "lookup_stock",
          "description": "Look up how many items of a product are in stock.",
          "parameters": {"type": "object", "properties": {"sku": {"type": "string"}}, "required": ["sku"]}}}]""";
    // An app would use its JSON library.
    static final Pattern CALL = Pattern.compile("\"id\": *\"(\\w+)\".*?sku\\W+([\\w-]+)");

    static String ask(Model llm, String history) {
        for (int attempt = 1; ; ++attempt) {
            try {
                llm.check(llm.ailiaLLMSetPromptJson(llm.handle, ("[" + history + "]").getBytes(StandardCharsets.UTF_8)));
                return llm.response();
            } catch (Model.Failure failure) {
                if (failure.status != MEMORY_INSUFFICIENT || attempt == 2) throw failure;
                System.out.println("Asking again after: " + failure.getMessage());
            }
        }
    }

    public static void main(String[] args) {
        if (args.length != 1) {
            System.err.println("usage: ToolRound MODEL.gguf");
            System.exit(2);
        }
        try (Model llm = new Model(args[0])) {
            llm.check(llm.ailiaLLMSetTools(llm.handle, TOOLS));
            String history = "{\"role\": \"user\", \"content\": \"How many DEMO-1 items are in stock?\"}";
            String reply = ask(llm, history);
            Matcher call = CALL.matcher(reply);
            if (call.find()) {
                int count = call.group(2).equals("DEMO-1") ? 12 : 0;
                System.out.println("lookup_stock(" + call.group(2) + ") = " + count);
                String result = "{\"role\": \"tool\", \"tool_call_id\": \"%s\", \"content\": \"%s\"}".formatted(call.group(1), count);
                reply = ask(llm, String.join(",", history, reply, result));
            }
            System.out.writeBytes((reply + "\n").getBytes(StandardCharsets.UTF_8));
        } catch (Model.Failure failure) {
            System.err.println(failure.getMessage());
            System.exit(1);
        }
    }
}
