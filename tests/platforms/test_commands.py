"""The program as a user starts it, with its streams redirected, on whichever system."""

import json
import os
import re
import subprocess
import sys
from contextlib import closing
from http.client import HTTPConnection

import pytest

from support.programs import AILIA_PY, EXAMPLES

pytestmark = pytest.mark.slow
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
TEXT = "在庫あり 📦 café"


def test_the_readmes_picture():
    arguments = "-m", SMOLVLM, "--image", EXAMPLES / "shapes.png", "--temperature", "0"
    command = [*AILIA_PY, "run", *arguments, "--threads", "2", "Describe this image."]
    print(text := subprocess.check_output(command, stdin=subprocess.DEVNULL).decode())
    assert all(word in text.lower() for word in ("red", "circle", "blue", "square"))


def test_redirected_output_is_utf8(tmp_path):
    from support.talker import ANSWER, talker

    command = [*AILIA_PY, "run", "-m", talker().model, TEXT]
    with (tmp_path / "out").open("wb") as file:
        subprocess.run(command, stdin=subprocess.DEVNULL, stdout=file, check=True)
    assert (tmp_path / "out").read_bytes().decode().startswith(ANSWER)


# The server signals itself, since Ctrl-Break can be sent only within a console.
STOPPABLE = """
import os, signal, threading, time
from ailia_py.cli import main

def stop():
    while not os.path.exists(os.environ["STOP_FILE"]):
        time.sleep(0.1)
    signal.raise_signal(getattr(signal, "SIGBREAK", signal.SIGTERM))

threading.Thread(target=stop, daemon=True).start()
main()
"""


def test_serve_answers_and_stops_when_asked(tmp_path):
    with subprocess.Popen(
        [sys.executable, "-c", STOPPABLE, "serve", "-m", SMOLVLM, "--port", "0"],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        encoding="utf-8",
        env=os.environ | {"STOP_FILE": str(tmp_path / "stop")},
    ) as server:
        try:
            said = (re.search(r"127\.0\.0\.1:(\d+)/v1", line) for line in server.stderr)
            with closing(HTTPConnection("127.0.0.1", int(next(filter(None, said))[1]))) as client:
                question = {"role": "user", "content": "What is the capital of France?"}
                for stream in False, True:
                    body = {"messages": [question], "temperature": 0, "max_tokens": 12}
                    client.request(
                        "POST",
                        "/v1/chat/completions",
                        json.dumps(body | {"stream": stream}),
                        {"Content-Type": "application/json"},
                    )
                    text = client.getresponse().read().decode()
                    assert "Paris" in text and text.endswith("[DONE]\n\n") == stream
            (tmp_path / "stop").touch()
            assert server.wait(120) == 0
        finally:
            server.kill()
