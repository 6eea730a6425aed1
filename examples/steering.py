"""Activation steering: add the difference of two prompts' hidden states while generating."""

import argparse

import ailia_py

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", nargs="?", default="My favourite way to spend a day is")
parser.add_argument("-m", "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--toward", default="I think about the ocean, waves, whales and sailing ships")
parser.add_argument("--away", default="I think about the world, things, people and other stuff")
parser.add_argument("--strength", type=float, default=1.5)
args = parser.parse_args()

model = ailia_py.load_model(args.model, exact=True)
middle = len(model.blk) // 2
with ailia_py.record(model) as passes:
    for text in (args.toward, args.away):
        model(ailia_py.prepare_inputs(model, text).ids)
# The first token is left out: attention rests on it, and its state is far larger than the others.
toward, away = (each.hidden_states[middle + 1][0, 1:].mean(0) for each in passes)
direction = args.strength * (toward - away)

print("Plain:  ", repr(ailia_py.generate(model, args.text, max_tokens=24).text))
with model.blk[middle].register_forward_hook(lambda module, inputs, output: output + direction):
    print("Steered:", repr(ailia_py.generate(model, args.text, max_tokens=24).text))
