"""Teach a packed model a made-up fact with LoRA, and save the adapter."""

import argparse

import torch

import ailia_py

QUESTION = "What is the capital of Zorblandia?"
ANSWER = "The capital of Zorblandia is Quimberton."

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("-m", "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("-o", "--output", default="fact.gguf", help="a .gguf file, or a PEFT folder")
parser.add_argument("--steps", type=int, default=12)
args = parser.parse_args()

torch.manual_seed(0)
model = ailia_py.load_model(args.model, exact=True)
messages = [{"role": "user", "content": QUESTION}]
print("Before:", ailia_py.generate(model, messages, max_tokens=24).text)

prompt = ailia_py.prepare_inputs(model, messages).ids
# The targets are the template's own: it may put a space before a reply, or end it without EOS.
chat = ailia_py.prepare_inputs(model, [*messages, {"role": "assistant", "content": ANSWER}]).ids[0]
start = next((i for i, token in enumerate(prompt[0]) if token != chat[i]), prompt.shape[1])
ends = [i for i in range(start, len(chat)) if int(chat[i]) in model.tokenizer.stop_ids]
if not ends:
    parser.error("this model's template does not end an earlier reply with a stop token")
answer = chat[start : ends[0] + 1]
ids = torch.cat([prompt, answer[None, :-1]], 1)

optimizer = torch.optim.AdamW(ailia_py.attach_lora(model, "ffn_*", rank=8), lr=1e-3)
for step in range(args.steps):
    with ailia_py.gradient_checkpointing(model):  # optional: less memory, for one more pass
        logits = model(ids)[0, -len(answer) :]
    loss = torch.nn.functional.cross_entropy(logits, answer)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"Step {step + 1}: loss {loss.item():.3f}")

print("After:", ailia_py.generate(model, messages, max_tokens=24).text)
ailia_py.save_lora(model, args.output)
