"""Describes an image. It is written for the vendor's package, and runs on either.

ailia-py exec --strict examples/describe.py MODEL.gguf MMPROJ.gguf examples/shapes.png
"""

import sys
from itertools import islice

import ailia_llm


def main(model_path: str, projector_path: str, image_path: str) -> None:
    model = ailia_llm.AiliaLLM()
    model.open(model_path, n_ctx=4096)
    model.open_multimodal_projector(projector_path)
    media = [{"media_type": "image", "file_path": image_path}]
    messages = [{"role": "user", "content": "<__media__>Describe this image.", "media_data": media}]
    for delta in islice(model.generate(messages, temp=0), 256):
        print(delta, end="", flush=True)
    print()
    model.close()


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    main(*sys.argv[1:])
