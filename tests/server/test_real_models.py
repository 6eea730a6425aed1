import base64
import json
import runpy
from pathlib import Path

import pytest

from ailia_py import Engine, load_model, load_projector
from support.chat import user
from support.serving import serving

EXAMPLES = Path(__file__).parents[2] / "examples"

pytestmark = pytest.mark.slow


def test_smollm_answers_from_a_tool(smollm_large):
    converse = runpy.run_path(str(EXAMPLES / "openai_tool_loop.py"))["converse"]
    with serving(Engine(load_model(smollm_large))) as site:
        for stream in (False, True):
            history = converse(site.client, "How many DEMO-1 items are in stock?", stream)
            _, asking, _, answer = history
            assert json.loads(asking["tool_calls"][0]["function"]["arguments"]) == {"sku": "DEMO-1"}
            assert "12" in answer["content"]


def test_smolvlm_describes_an_image(smolvlm):
    model, projector = smolvlm
    data = base64.b64encode((EXAMPLES / "shapes.png").read_bytes()).decode()
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}
    history = [user([image, {"type": "text", "text": "Describe this image."}])]
    with serving(Engine(load_model(model), load_projector(projector))) as site:
        text = site.chat(history, temperature=0, max_tokens=200).choices[0].message.content
    assert all(word in text.lower() for word in ("red", "blue", "circle")), text
