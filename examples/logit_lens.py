"""Logit lens: the next tokens that the model would choose if it stopped after each block."""

import argparse

import ailia_py

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", nargs="?", default="The Eiffel Tower is in the city of")
parser.add_argument("-m", "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
args = parser.parse_args()

model = ailia_py.load_model(args.model, exact=True)
with ailia_py.record(model) as passes:
    model(ailia_py.prepare_inputs(model, args.text).ids)

for index, hidden in enumerate(passes[0].hidden_states[1:]):
    best = model.output(model.output_norm(hidden[0, -1])).topk(3).indices
    tokens = [model.tokenizer.decode([token], special=True) for token in best.tolist()]
    print(f"Block {index:2}:", *(f"{token!r:16}" for token in tokens))
