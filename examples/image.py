"""Ask about an image, then ask a follow-up, which does not encode the image again.

python examples/image.py MODEL.gguf MMPROJ.gguf examples/shapes.png
"""

import sys

from ailia_py import AiliaLLM


def main(model_path: str, projector_path: str, image_path: str) -> None:
    image = {"media_type": "image", "file_path": image_path}
    questions = [
        {"role": "user", "content": "<__media__>Describe this image.", "media_data": [image]},
        {"role": "user", "content": "Which colors do you see?"},
    ]
    with AiliaLLM() as model:
        model.open(model_path, n_ctx=4096)
        model.open_multimodal_projector(projector_path)
        history = []
        for question in questions:
            history.append(question)
            for delta in model.generate(history):
                print(delta, end="", flush=True)
            print()
            if model.context_full():
                sys.exit("The context is full.")
            history.append(model.get_response_json())


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    main(*sys.argv[1:])
