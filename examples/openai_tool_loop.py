"""A tool loop for OpenAI's Python package. Only `base_url` says that the model is local.

ailia-py serve -m HuggingFaceTB/SmolLM2-1.7B-Instruct
python examples/openai_tool_loop.py [--stream] [--base-url URL]
"""

import argparse
import json
import os
from typing import Any

from openai import OpenAI

MAX_ROUNDS = 4
STOCK = {"DEMO-1": 12}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "lookup_stock",
            "description": "Look up how many items of a product are in stock.",
            "parameters": {
                "type": "object",
                "properties": {"sku": {"type": "string"}},
                "required": ["sku"],
            },
        },
    }
]


def lookup_stock(sku: str) -> dict[str, Any]:
    return {"sku": sku, "in_stock": STOCK.get(sku, 0)}


def ask(client: OpenAI, messages: list[Any], stream: bool) -> tuple[dict[str, Any], str | None]:
    """The assistant's next message, and why it ended."""
    request: Any = {"model": "local", "messages": messages, "tools": TOOLS, "tool_choice": "auto"}
    request |= {"temperature": 0, "max_completion_tokens": 200}
    if not stream:
        [choice] = client.chat.completions.create(**request).choices
        return choice.message.model_dump(exclude_none=True), choice.finish_reason

    content, calls, finish = "", {}, None
    for chunk in client.chat.completions.create(**request, stream=True):
        [choice] = chunk.choices
        content += choice.delta.content or ""
        finish = choice.finish_reason
        for part in choice.delta.tool_calls or ():
            if part.index not in calls:
                function = {"name": part.function.name, "arguments": ""}
                calls[part.index] = {"id": part.id, "type": "function", "function": function}
            calls[part.index]["function"]["arguments"] += part.function.arguments
    message = {"role": "assistant", "content": content}
    return message | ({"tool_calls": list(calls.values())} if calls else {}), finish


def converse(client: OpenAI, question: str, stream: bool = False) -> list[Any]:
    messages: list[Any] = [{"role": "user", "content": question}]
    for _ in range(MAX_ROUNDS):
        answer, finish = ask(client, messages, stream)
        messages.append(answer)
        if finish != "tool_calls":  # a call that the token limit cut off ends with "length"
            break
        for call in answer["tool_calls"]:
            result = lookup_stock(**json.loads(call["function"]["arguments"]))
            messages.append(
                {"role": "tool", "tool_call_id": call["id"], "content": json.dumps(result)}
            )
    return messages


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Ask a question that needs a tool.")
    parser.add_argument("--base-url", default="http://127.0.0.1:8080/v1")
    parser.add_argument("--stream", action="store_true")
    arguments = parser.parse_args()
    client = OpenAI(base_url=arguments.base_url, api_key=os.environ.get("AILIA_API_KEY") or "none")
    for message in converse(client, "How many DEMO-1 items are in stock?", arguments.stream):
        print(json.dumps(message))
