"""One round of tool use, written for the vendor's package and run on ailia-py.

ailia-py convert HuggingFaceTB/SmolLM2-1.7B-Instruct -o smollm2.gguf
ailia-py exec examples/tool_round.py smollm2.gguf

It asks again if memory runs out. With the script it needs no model:

AILIA_PY_SCRIPT=examples/tool_round.jsonl ailia-py exec --strict examples/tool_round.py MODEL.gguf
"""

import json
import sys

import ailia_llm

MEMORY_INSUFFICIENT = -5  # the vendor's package does not name this status
STOCK = {"DEMO-1": 12}
LOOKUP_STOCK = {
    "name": "lookup_stock",
    "description": "Look up how many items of a product are in stock.",
    "parameters": {
        "type": "object",
        "properties": {"sku": {"type": "string"}},
        "required": ["sku"],
    },
}


def lookup_stock(sku: str) -> int:
    return STOCK.get(sku, 0)


def ask(model: ailia_llm.AiliaLLM, history: list[dict], retry: bool = True) -> dict:
    try:
        for _delta in model.generate_json(history, temp=0):
            pass
    except ailia_llm.AiliaLLMError as error:
        if error.code != MEMORY_INSUFFICIENT or not retry:
            raise
        print(f"Asking again after: {model.get_error_detail()} (status {error.code})")
        return ask(model, history, retry=False)
    return model.get_response_json()


def main(model_path: str) -> None:
    model = ailia_llm.AiliaLLM()
    model.open(model_path, n_ctx=4096)
    model.set_tools([{"type": "function", "function": LOOKUP_STOCK}])
    history = [{"role": "user", "content": "How many DEMO-1 items are in stock?"}]
    for _ in range(4):
        reply = ask(model, history)
        history.append(reply)
        if "tool_calls" not in reply:
            print(reply["content"])
            return
        for call in reply["tool_calls"]:
            arguments = json.loads(call["function"]["arguments"])
            count = lookup_stock(**arguments)
            print(f"lookup_stock({arguments}) = {count}")
            history.append({"role": "tool", "tool_call_id": call["id"], "content": str(count)})
    sys.exit("The model kept calling tools.")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
