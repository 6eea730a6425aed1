// Describes an image through P/Invoke, generating on pool threads as a Unity script would.
//
//   ailia-py build-c-library lib
//   mcs examples/csharp/Describe.cs -out:lib/Describe.exe
//   mono lib/Describe.exe MODEL.gguf MMPROJ.gguf examples/shapes.png

using System;
using System.IO;
using System.Runtime.InteropServices;
using System.Threading.Tasks;

static class Describe {
    const string Library = "ailia_llm";

    // Mono passes strings as UTF-8.
    [StructLayout(LayoutKind.Sequential)]
    struct MediaData {
        public string media_type, file_path;
        public IntPtr data;
        public uint data_size, width, height;
    }

    [StructLayout(LayoutKind.Sequential)]
    struct Message {
        public string role, content;
        public IntPtr media_data;
        public uint media_count;
    }

    [DllImport(Library)] static extern int ailiaLLMCreate(out IntPtr llm);
    [DllImport(Library)] static extern void ailiaLLMDestroy(IntPtr llm);
    [DllImport(Library)] static extern int ailiaLLMOpenModelFileA(IntPtr llm, string path, uint n_ctx);
    [DllImport(Library)] static extern int ailiaLLMOpenMultimodalProjectorFileA(IntPtr llm, string path);
    [DllImport(Library)] static extern int ailiaLLMSetSamplingParams(IntPtr llm, uint top_k, float top_p, float temp, uint seed);
    [DllImport(Library)] static extern int ailiaLLMSetMultimodalPrompt(IntPtr llm, Message[] messages, uint count);
    [DllImport(Library)] static extern int ailiaLLMGenerate(IntPtr llm, out uint done);
    [DllImport(Library)] static extern int ailiaLLMGetDeltaTextSize(IntPtr llm, out uint size);
    [DllImport(Library)] static extern int ailiaLLMGetDeltaText(IntPtr llm, [Out] byte[] text, uint size);
    [DllImport(Library)] static extern IntPtr ailiaLLMGetErrorDetail(IntPtr llm);

    static IntPtr llm;

    static void Check(int status) {
        if (status != 0)
            throw new IOException($"{Marshal.PtrToStringAnsi(ailiaLLMGetErrorDetail(llm))} (status {status})");
    }

    static void SetPrompt(byte[] file) {
        GCHandle pinned = GCHandle.Alloc(file, GCHandleType.Pinned);
        IntPtr entry = Marshal.AllocHGlobal(Marshal.SizeOf<MediaData>());
        var image = new MediaData { media_type = "image", data = pinned.AddrOfPinnedObject(), data_size = (uint)file.Length };
        Marshal.StructureToPtr(image, entry, false);
        var message = new Message { role = "user", content = "<__media__>Describe this image.", media_data = entry, media_count = 1 };
        int status = ailiaLLMSetMultimodalPrompt(llm, new[] { message }, 1);
        Marshal.DestroyStructure<MediaData>(entry);
        Marshal.FreeHGlobal(entry);
        pinned.Free();
        Check(status);
    }

    // The next token's bytes, which may be part of a character; null when the reply is done.
    static byte[] NextDelta() {
        uint done, size;
        Check(ailiaLLMGenerate(llm, out done));
        if (done != 0) return null;
        Check(ailiaLLMGetDeltaTextSize(llm, out size));
        var text = new byte[size];
        Check(ailiaLLMGetDeltaText(llm, text, size));
        Array.Resize(ref text, text.Length - 1);
        return text;
    }

    static int Main(string[] args) {
        if (args.Length != 3) {
            Console.Error.WriteLine("usage: Describe.exe MODEL.gguf MMPROJ.gguf IMAGE");
            return 2;
        }
        try {
            Check(ailiaLLMCreate(out llm));
            Check(ailiaLLMOpenModelFileA(llm, args[0], 4096));
            Check(ailiaLLMOpenMultimodalProjectorFileA(llm, args[1]));
            Check(ailiaLLMSetSamplingParams(llm, 40, 0.9f, 0f, 1234));
            SetPrompt(File.ReadAllBytes(args[2]));
            Stream output = Console.OpenStandardOutput();
            for (int count = 0; count < 256; ++count) {
                byte[] delta = Task.Run(() => NextDelta()).GetAwaiter().GetResult();
                if (delta == null) break;
                output.Write(delta, 0, delta.Length);
            }
            Console.WriteLine();
            return 0;
        } catch (IOException error) {
            Console.Error.WriteLine(error.Message);
            return 1;
        } finally {
            ailiaLLMDestroy(llm);
        }
    }
}
