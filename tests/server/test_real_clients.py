"""Other people's clients, told only the base URL, on a scripted model and on a real one.

The Python ones are in the `clients` extra. Node's are found through `NODE_PATH`.
"""

import asyncio
import json
import os
import shutil
import socket
import subprocess
from pathlib import Path

import pytest
import requests
from pydantic import BaseModel

from ailia_py import Engine, Sampling, load_model
from ailia_py.server.web.exchange import Exchange
from support.chat import Q, user
from support.protocols import READERS, THOUGHT, gemma_call
from support.serving import serving

pytestmark = pytest.mark.slow

MODEL = "local"
STOCK = "How many DEMO-1 items are in stock?"
CAPITAL = "What is the capital of France?"
OFFLINE = {
    "LANGCHAIN_TRACING_V2": "false",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_AUTOROUTER_PRESETS": "True",
    "LITELLM_LOCAL_BLOG_POSTS": "True",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_POLICY_TEMPLATES": "True",
    "LITELLM_MODE": "PRODUCTION",  # reads no .env file
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "PYDANTIC_AI_NO_BANNER": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
}
LOOP = asyncio.Runner()  # one for all, as clients keep their connections
asked = []


class Capital(BaseModel):
    city: str


def lookup_stock(sku: str) -> str:
    """Look up how many items of a product are in stock."""
    asked.append(sku)
    return json.dumps({"in_stock": 12})


FUNCTION = {"name": "lookup_stock", "description": lookup_stock.__doc__}
FUNCTION["parameters"] = {
    "type": "object",
    "properties": {"sku": {"type": "string"}},
    "required": ["sku"],
    "additionalProperties": False,
}
CHAT_TOOLS = [{"type": "function", "function": FUNCTION | {"strict": True}}]


def chat_round(complete):
    messages = [user(STOCK)]
    asking = complete(messages)
    messages.append(asking.model_dump(exclude_none=True))
    for call in asking.tool_calls:
        result = lookup_stock(**json.loads(call.function.arguments))
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return complete(messages).content


class OpenAIChat:
    package = "openai"

    def __init__(self, openai):
        self.client = openai.OpenAI(_strict_response_validation=True)

    def ask(self, messages, **fields):
        with self.client.chat.completions.stream(model=MODEL, messages=messages, **fields) as reply:
            return reply.get_final_completion().choices[0].message

    def tools(self):
        return chat_round(lambda messages: self.ask(messages, tools=CHAT_TOOLS))

    def structured(self):
        return self.ask([user(CAPITAL)], response_format=Capital).parsed


class OpenAIResponses(OpenAIChat):
    def ask(self, items, **fields):
        with self.client.responses.stream(model=MODEL, input=items, **fields) as reply:
            return reply.get_final_response()

    def tools(self):
        tools = [{"type": "function", **FUNCTION}]
        first = self.ask(STOCK, tools=tools)
        call = first.output[-1]
        result = {"type": "function_call_output", "call_id": call.call_id}
        result["output"] = lookup_stock(**json.loads(call.arguments))
        return self.ask([result], tools=tools, previous_response_id=first.id).output_text

    def structured(self):
        return self.ask(CAPITAL, text_format=Capital).output_parsed


class Agents:
    package = "agents"

    def __init__(self, agents):
        self.agents = agents

    async def ask(self, question, **fields):
        result = self.agents.Runner.run_streamed(self.agents.Agent("Clerk", **fields), question)
        async for _ in result.stream_events():
            pass
        return result.final_output

    def tools(self):
        return LOOP.run(self.ask(STOCK, tools=[self.agents.function_tool(lookup_stock)]))

    def structured(self):
        return LOOP.run(self.ask(CAPITAL, output_type=Capital))


class PydanticAI:
    package = "pydantic_ai"

    def __init__(self, pydantic_ai):
        self.agent = pydantic_ai.Agent

    async def ask(self, question, **fields):
        async def read(context, events):  # with a handler, each request is streamed
            async for _ in events:
                pass

        agent = self.agent(f"openai:{MODEL}", **fields)
        return (await agent.run(question, event_stream_handler=read)).output

    def tools(self):
        return LOOP.run(self.ask(STOCK, tools=[lookup_stock]))

    def structured(self):
        return LOOP.run(self.ask(CAPITAL, output_type=Capital))


class Anthropic:
    package = "anthropic"

    def __init__(self, anthropic):
        self.client = anthropic.Anthropic(_strict_response_validation=True)
        self.tool = anthropic.beta_tool(lookup_stock)

    def tools(self):
        [model] = self.client.models.list()
        fields = {"model": model.id, "max_tokens": 200, "messages": [user(STOCK)]}
        runner = self.client.beta.messages.tool_runner(tools=[self.tool], stream=True, **fields)
        return runner.until_done().content[-1].text

    def structured(self):
        fields = {"model": MODEL, "max_tokens": 200, "messages": [user(CAPITAL)]}
        with self.client.messages.stream(output_format=Capital, **fields) as stream:
            return stream.get_final_message().parsed_output


class LangChain:
    package = "langchain_openai"

    def __init__(self, langchain_openai):
        self.model = langchain_openai.ChatOpenAI(model=MODEL, streaming=True)

    def tools(self):
        model, messages = self.model.bind_tools([lookup_stock]), [user(STOCK)]
        messages.append(model.invoke(messages))
        for call in messages[-1].tool_calls:
            result = lookup_stock(**call["args"])
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
        return model.invoke(messages).content

    def structured(self):
        return self.model.with_structured_output(Capital).invoke(CAPITAL)


class LiteLLM:
    package = "litellm"

    def __init__(self, litellm):
        self.litellm = litellm

    def ask(self, messages, **fields):
        chunks = self.litellm.completion(f"openai/{MODEL}", messages, stream=True, **fields)
        return self.litellm.stream_chunk_builder(list(chunks)).choices[0].message

    def tools(self):
        return chat_round(lambda messages: self.ask(messages, tools=CHAT_TOOLS))

    def structured(self):
        reply = self.ask([user(CAPITAL)], response_format=Capital)
        return Capital.model_validate_json(reply.content)


class Node:
    def __init__(self, name):
        if not (shutil.which("node") and os.environ.get("NODE_PATH")):
            pytest.skip("needs Node, and NODE_PATH with openai, ai, its providers and zod")
        self.command = ["node", Path(__file__).with_name("real_clients.cjs"), name]

    def ask(self, task, question):
        done = subprocess.run([*self.command, task, question], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        result = json.loads(done.stdout.splitlines()[-1])
        asked.extend(result["asked"])
        return result["answer"]

    def tools(self):
        return self.ask("tools", STOCK)

    def structured(self):
        return Capital(**self.ask("structured", CAPITAL))


PYTHON = [OpenAIChat, OpenAIResponses, Agents, PydanticAI, Anthropic, LangChain, LiteLLM]
NODE = ["openai chat", "openai responses", "ai openai", "ai anthropic"]
every_client = pytest.mark.parametrize(
    "kind", PYTHON + NODE, ids=lambda kind: getattr(kind, "__name__", f"node {kind}")
)


@pytest.fixture
def sent(monkeypatch):
    """The responses so far, each with its path."""
    answer, sent = Exchange.__call__, []

    async def overheard(self, scope, receive, send):
        response = requests.Response()
        response._content = b""
        sent.append((scope["path"], response))

        async def copy(message):
            if "status" in message:
                response.status_code = message["status"]
                response.headers.update((k.decode(), v.decode()) for k, v in message["headers"])
            response._content += message.get("body", b"")
            await send(message)

        await answer(self, scope, receive, copy)

    monkeypatch.setattr(Exchange, "__call__", overheard)
    return sent


def check_events(sent):
    """Most clients are lenient, so all that they were sent is held to the SDKs' own types."""
    pytest.importorskip("anthropic")
    answers = [(path, response) for path, response in sent if response.ok]
    assert len(answers) == 3
    for path, response in answers:
        assert response.headers["content-type"].startswith("text/event-stream")
        READERS[path](response)


@pytest.fixture
def connect(monkeypatch):
    """Gives a kind of client for a site. A Python one cannot look up any other host."""
    hosts, look_up = set(), socket.getaddrinfo

    def only_loopback(host, *rest, **options):
        if host not in ("127.0.0.1", b"127.0.0.1"):
            hosts.add(host)
            raise socket.gaierror(f"{host} is not the server under test")
        return look_up(host, *rest, **options)

    def connect(kind, site):
        monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
        settings = {"OPENAI_BASE_URL": f"{site.url}/v1", "OPENAI_API_KEY": "none"}
        settings |= {"ANTHROPIC_BASE_URL": site.url, "ANTHROPIC_API_KEY": "none"}
        for name, value in (OFFLINE | settings).items():
            monkeypatch.setenv(name, value)
        asked.clear()
        return Node(kind) if kind in NODE else kind(pytest.importorskip(kind.package))

    yield connect
    assert not hosts


@pytest.fixture(scope="module")
def real(smollm_large):
    engine = Engine(load_model(smollm_large), n_ctx=1024)
    with serving(engine, Sampling(temperature=0)) as site:
        yield site


@every_client
def test_a_scripted_model_that_thinks(gemma, shown, connect, sent, kind):
    client = connect(kind, gemma)
    gemma.say(THOUGHT + "Looking." + gemma_call("lookup_stock", sku="DEMO-1"), "There are 12.")
    assert (client.tools(), asked) == ("There are 12.", ["DEMO-1"])
    for text in (STOCK, FUNCTION["description"], "Looking.", "DEMO-1" + Q, "in_stock"):
        assert shown().count(text) == 1, text  # some clients send only what the server lacks
    # These two take their answer as a call.
    function = {PydanticAI: "final_result", "ai anthropic": "json"}.get(kind)
    gemma.say(gemma_call(function, city="Paris") if function else '{"city": "Paris"}')
    assert client.structured() == Capital(city="Paris")
    check_events(sent)


@every_client
def test_a_real_model(real, connect, sent, kind):
    client = connect(kind, real)
    assert "12" in client.tools()
    assert asked == ["DEMO-1"]
    assert client.structured() == Capital(city="Paris")
    check_events(sent)


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
@pytest.mark.parametrize("stream", [False, True])
def test_litellm_recognizes_an_overflow(llama, connect, provider, stream):
    litellm = connect(LiteLLM, llama).litellm
    with pytest.raises(litellm.ContextWindowExceededError):
        list(litellm.completion(f"{provider}/{MODEL}", [user("x y " * 2000)], stream=stream))
