"""A saliency map: the parts of an image that a reply depends on, saved as a picture."""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from PIL import Image

import ailia_py
from ailia_loaders.media import open_image

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("image", nargs="?", default=Path(__file__).with_name("shapes.png"))
parser.add_argument("-m", "--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
parser.add_argument("--mmproj", help="the projector, if none comes with the model")
parser.add_argument("--question", default="What colour is the circle?")
parser.add_argument("-o", "--output", default="saliency.png")
args = parser.parse_args()

model = ailia_py.load_model(args.model, exact=True)
projector = ailia_py.load_projector(args.mmproj or args.model, weights="float32", image_tokens=64)
content = [{"type": "image", "file_path": args.image}, {"type": "text", "text": args.question}]
messages = [{"role": "user", "content": content}]
reply = ailia_py.generate(model, messages, projector, max_tokens=8)
print("Reply:", reply.text)

with ailia_py.gradient_checkpointing(projector.vision):
    inputs = ailia_py.prepare_inputs(model, messages, projector, requires_grad=True)
answer = inputs.ids.new_tensor([reply.ids or [model.tokenizer.eos_id]])
ids = torch.cat([inputs.ids, answer], 1)
logits = model(ids, embeddings=torch.cat([inputs.embeddings, model.embed(answer)], 1))
F.cross_entropy(logits[0, -answer.numel() - 1 : -1], answer[0]).backward()

pixels = inputs.media[0].pieces[-1]  # after any tiles comes the whole image
# Gradient times input. The gradient alone is largest on blank patches, which hold no evidence.
background = pixels.flatten(1).median(1).values[:, None, None]
effect = pixels.grad * (pixels - background).detach()
heat = F.avg_pool2d(effect.sum(0, keepdim=True), 16)[0].abs()
heat = (255 * (heat / heat.max()).nan_to_num().sqrt()).byte().cpu().numpy()
picture = open_image(args.image).decode().convert("L").point(lambda grey: grey // 2).convert("RGB")
mask = Image.fromarray(heat).resize(picture.size, Image.Resampling.BICUBIC)
Image.composite(Image.new("RGB", picture.size, "yellow"), picture, mask).save(args.output)
print(f"Wrote {args.output}: yellow marks what the reply depends on")
