// Describes an image through JNI, and prints the reply as it comes.
//
//   javac -sourcepath examples/java -d classes examples/java/Describe.java
//   ailia-py exec java -cp classes Describe MODEL.gguf MMPROJ.gguf examples/shapes.png

import axip.ailia_llm.AiliaLLMMediaData;
import axip.ailia_llm.AiliaLLMMultimodalChatMessage;

public class Describe {
    public static void main(String[] args) {
        if (args.length != 3) {
            System.err.println("usage: Describe MODEL.gguf MMPROJ.gguf IMAGE");
            System.exit(2);
        }
        try (Model llm = new Model(args[0])) {
            llm.check(llm.ailiaLLMOpenMultimodalProjectorFileA(llm.handle, args[1]));
            AiliaLLMMediaData[] media = {new AiliaLLMMediaData("image", args[2], null, 0, 0)};
            AiliaLLMMultimodalChatMessage[] messages = {
                new AiliaLLMMultimodalChatMessage("user", "<__media__>Describe this image.", media)
            };
            llm.check(llm.ailiaLLMSetMultimodalPrompt(llm.handle, messages, 1));
            byte[] delta;
            for (int count = 0; count < 256 && (delta = llm.nextDelta()) != null; ++count)
                System.out.write(delta, 0, delta.length - 1);
            System.out.println();
        } catch (Model.Failure failure) {
            System.err.println(failure.getMessage());
            System.exit(1);
        }
    }
}
