import json

import pytest

from support.chat import user
from support.tiny import tiny_llama


@pytest.fixture(scope="session")
def model_options():
    model = str(tiny_llama().gguf())
    return ["-m", model, "--weights", "float32", "--threads", "1", "--temperature", "0"]


@pytest.fixture(scope="session")
def request_line():
    def line(number, **fields):
        body = {"model": "any", "messages": [user(f"質問 {number}")], "max_tokens": 4} | fields
        entry = {"custom_id": f"r{number}", "method": "POST", "url": "/v1/chat/completions"}
        return json.dumps(entry | {"body": body}, ensure_ascii=False)

    return line
