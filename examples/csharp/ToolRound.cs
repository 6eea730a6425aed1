// One round of tool use, which asks again if memory runs out. With the script it needs no model:
//
//   mcs examples/csharp/ToolRound.cs -out:ToolRound.exe
//   AILIA_PY_SCRIPT=examples/tool_round.jsonl ailia-py exec mono ToolRound.exe MODEL.gguf

using System;
using System.IO;
using System.Runtime.InteropServices;
using System.Text;
using System.Text.RegularExpressions;

static class ToolRound {
    const string Library = "ailia_llm";
    const int MemoryInsufficient = -5;
    const string Tools = @"[{""type"": ""function"", ""function"": {""name"": ""lookup_stock"",
      ""description"": ""Look up how many items of a product are in stock."",
      ""parameters"": {""type"": ""object"", ""properties"": {""sku"": {""type"": ""string""}}, ""required"": [""sku""]}}}]";

    // Mono passes strings as UTF-8.
    [DllImport(Library)] static extern int ailiaLLMCreate(out IntPtr llm);
    [DllImport(Library)] static extern void ailiaLLMDestroy(IntPtr llm);
    [DllImport(Library)] static extern int ailiaLLMOpenModelFileA(IntPtr llm, string path, uint n_ctx);
    [DllImport(Library)] static extern int ailiaLLMSetSamplingParams(IntPtr llm, uint top_k, float top_p, float temp, uint seed);
    [DllImport(Library)] static extern int ailiaLLMSetTools(IntPtr llm, string json);
    [DllImport(Library)] static extern int ailiaLLMSetPromptJson(IntPtr llm, string json);
    [DllImport(Library)] static extern int ailiaLLMGenerate(IntPtr llm, out uint done);
    [DllImport(Library)] static extern int ailiaLLMGetResponseJsonSize(IntPtr llm, out uint size);
    [DllImport(Library)] static extern int ailiaLLMGetResponseJson(IntPtr llm, [Out] byte[] json, uint size);
    [DllImport(Library)] static extern IntPtr ailiaLLMGetErrorDetail(IntPtr llm);

    static IntPtr llm;

    static string Cause(int status) => $"{Marshal.PtrToStringAnsi(ailiaLLMGetErrorDetail(llm))} (status {status})";

    static void Check(int status) {
        if (status != 0) throw new IOException(Cause(status));
    }

    static int Generate(string history) {
        int status = ailiaLLMSetPromptJson(llm, $"[{history}]");
        for (uint done = 0; status == 0 && done == 0;) status = ailiaLLMGenerate(llm, out done);
        return status;
    }

    static string Ask(string history) {
        int status = Generate(history);
        if (status == MemoryInsufficient) {
            Console.WriteLine($"Asking again after: {Cause(status)}");
            status = Generate(history);
        }
        Check(status);
        uint size;
        Check(ailiaLLMGetResponseJsonSize(llm, out size));
        var json = new byte[size];
        Check(ailiaLLMGetResponseJson(llm, json, size));
        return Encoding.UTF8.GetString(json, 0, json.Length - 1);
    }

    static int Main(string[] args) {
        if (args.Length != 1) {
            Console.Error.WriteLine("usage: ToolRound.exe MODEL.gguf");
            return 2;
        }
        Console.OutputEncoding = new UTF8Encoding(false);
        try {
            Check(ailiaLLMCreate(out llm));
            Check(ailiaLLMOpenModelFileA(llm, args[0], 4096));
            Check(ailiaLLMSetSamplingParams(llm, 40, 0.9f, 0f, 1234));
            Check(ailiaLLMSetTools(llm, Tools));
            string history = @"{""role"": ""user"", ""content"": ""How many DEMO-1 items are in stock?""}";
            string reply = Ask(history);
            // An app would use its JSON library.
            Match call = Regex.Match(reply, @"""id"": *""(\w+)"".*?sku\W+([\w-]+)");
            if (call.Success) {
                string id = call.Groups[1].Value, sku = call.Groups[2].Value;
                int count = sku == "DEMO-1" ? 12 : 0;
                Console.WriteLine($"lookup_stock({sku}) = {count}");
                reply = Ask($@"{history}, {reply}, {{""role"": ""tool"", ""tool_call_id"": ""{id}"", ""content"": ""{count}""}}");
            }
            Console.WriteLine(reply);
            return 0;
        } catch (IOException error) {
            Console.Error.WriteLine(error.Message);
            return 1;
        } finally {
            ailiaLLMDestroy(llm);
        }
    }
}
