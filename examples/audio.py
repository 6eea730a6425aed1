"""Transcribe a recording with Gemma 4 E2B or E4B, through a JSON history.

python examples/audio.py MODEL.gguf MMPROJ.gguf speech.wav
"""

import sys

from ailia_py import AiliaLLM


def main(model_path: str, projector_path: str, audio_path: str) -> None:
    parts = [
        {"type": "text", "text": "Transcribe this."},
        {"type": "audio", "file_path": audio_path},
    ]
    with AiliaLLM() as model:
        model.open(model_path)
        model.open_multimodal_projector(projector_path)
        for delta in model.generate_json([{"role": "user", "content": parts}], temp=0):
            print(delta, end="", flush=True)
        print()
        if model.context_full():
            sys.exit("The context is full.")


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    main(*sys.argv[1:])
