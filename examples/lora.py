"""Teach a packed model a made-up fact with LoRA, and save the adapter. Needs the train extra."""

import argparse

import ailia_py

QUESTION = "What is the capital of Zorblandia?"
ANSWER = "The capital of Zorblandia is Quimberton."

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("-m", "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("-o", "--output", default="fact.gguf", help="a .gguf file, or a PEFT folder")
parser.add_argument("--steps", type=int, default=12)
args = parser.parse_args()

model = ailia_py.load_model(args.model, exact=True)
messages = [{"role": "user", "content": QUESTION}]
print("Before:", ailia_py.generate(model, messages, max_tokens=24).text)

# The targets are the template's own: it may put a space before a reply, or end it without EOS.
chat = [*messages, {"role": "assistant", "content": ANSWER}]
[example] = ailia_py.label_chats(model, [chat])
targets = [token for token in example.labels if token != -100]
print("Targets:", repr(model.tokenizer.decode(targets, special=True)))

settings = ailia_py.Training(epochs=args.steps, learning_rate=1e-3, rank=8, targets="ffn_*")
result = ailia_py.train(model, [chat], args.output, settings=settings)
for step, loss in result.losses.items():
    print(f"Step {step}: loss {loss:.3f}")

print("After:", ailia_py.generate(model, messages, max_tokens=24).text)
