"""The rules for pages, in a real browser. It can look up no name but those of these tests."""

import json
import re
import shutil
import subprocess
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from ailia_py.server import CHAT_URL
from support.serving import HELLO, PATIENCE, ScriptedEngine, serving

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH"),
]

# Asks as an SDK does, and then in the three ways that need no preflight.
PAGE = """<iframe name="answer"></iframe><form method="post" enctype="text/plain" target="answer">
<input></form><output></output><script type="module">
const [url, body] = ARGUMENTS, method = "POST";
const headers = { "Content-Type": "application/json", "X-Stainless-OS": "Linux" };
const said = await fetch(url, { method, headers, body })
  .then(async (response) => (await response.json()).choices[0].message.content)
  .catch((error) => error.name);
await fetch(url, { method, body, mode: "no-cors" });
await fetch(url, { method, body: new Blob([body]), mode: "no-cors" });
const [frame, form, input, output] = document.querySelectorAll("iframe, form, input, output");
[form.action, input.name, input.value] = [url, body.slice(0, -1) + ', "user": "', '"}'];
await new Promise((resolve) => ((frame.onload = resolve), form.submit()));
output.textContent = said;
</script>"""


@pytest.mark.parametrize(
    ("host", "said", "replies"),
    [("localhost", "Hi", 4), ("app.example", "Hi", 4), ("other.example", "TypeError", 0)],
)
def test_only_local_and_allowed_pages_reach_the_model(llama_model, tmp_path, host, said, replies):
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    engine = ScriptedEngine(llama_model, threads=1)
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), handler) as pages,
        serving(engine, allow_origins=["http://app.example:*"]) as site,
    ):
        site.say(*["Hi"] * 4)
        arguments = json.dumps([site.url + CHAT_URL, json.dumps({"messages": HELLO})])
        (tmp_path / "index.html").write_text(PAGE.replace("ARGUMENTS", arguments))
        command = ["chromium", "--headless", "--no-sandbox", "--disable-background-networking"]
        command += [f"--host-resolver-rules=MAP {host} 127.0.0.1,MAP * ~NOTFOUND,EXCLUDE 127.0.0.1"]
        command += [f"--user-data-dir={tmp_path / 'profile'}", "--virtual-time-budget=600000"]
        command += ["--dump-dom", f"http://{host}:{pages.server_port}/"]
        threading.Thread(target=pages.serve_forever, daemon=True).start()
        try:
            page = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE).stdout
        finally:
            pages.shutdown()
    assert re.findall("<output>(.*)</output>", page) == [said]
    assert 4 - len(engine.scripts) == replies
