"""Which pages may use the server. Requests carry the headers that a browser would add."""

import pytest
import requests

from ailia_py.cli import execute
from ailia_py.engine import Engine
from ailia_py.server import CHAT_URL
from support.protocols import IGNORED
from support.serving import HELLO, serving

BODY = {"messages": HELLO, "max_tokens": 1}
OTHER = {"Origin": "https://other.example"}
AS_JSON = {"Content-Type": "application/json"}
ALLOW = "Access-Control-Allow-Origin"


@pytest.fixture(scope="module")
def site(llama_model):
    origins = ["HTTPS://App.example:443/chat/", "https://*.team.example,chrome-extension://*"]
    with serving(Engine(llama_model, threads=1), allow_origins=origins) as site:
        yield site


def preflight(site, origin):
    asks = {"Method": "POST", "Headers": "authorization,content-type,x-stainless-os"}
    asks["Private-Network"] = "true"
    headers = {f"Access-Control-Request-{name}": value for name, value in asks.items()}
    return requests.options(site.url + CHAT_URL, headers=headers | {"Origin": origin})


def has_cors(response):
    return any(name.lower().startswith("access-control") for name in response.headers)


@pytest.mark.parametrize(
    "origin",
    [
        *("http://localhost:5173", "https://127.0.0.1", "http://[::1]:3000", "tauri://localhost"),
        *("http://tauri.localhost", "vscode-webview://1a2b", "app://obsidian.md"),
        *("https://app.example", "https://a.team.example", "chrome-extension://abc"),
    ],
)
def test_local_and_allowed_pages_may_read_replies_and_errors(site, origin):
    asked = preflight(site, origin)
    assert (asked.status_code, asked.headers[ALLOW]) == (200, origin)
    assert "x-stainless-os" in asked.headers["Access-Control-Allow-Headers"]
    for body, status in ((BODY | {"stream": True}, 200), ({}, 400)):
        response = site.post(body, headers={"Origin": origin})
        assert (response.status_code, response.headers[ALLOW]) == (status, origin)
        assert IGNORED in response.headers["Access-Control-Expose-Headers"]


@pytest.mark.parametrize(
    "origin",
    [
        *("https://other.example", "null", "http://localhost.other.example", "http://app.example"),
        *("http://127.0.0.1.other.example", "https://app.example.net", "https://ateam.example"),
    ],
)
def test_other_pages_get_no_cors_and_no_model(site, origin):
    responses = [preflight(site, origin)]
    for kind in (
        *(None, "text/plain", "Text/Plain; a=application/json"),
        *("application/x-www-form-urlencoded", "multipart/form-data; boundary=a"),
    ):
        headers = {"Origin": origin, "Content-Type": kind}
        responses.append(site.post(BODY, "/chat/completions/", headers=headers))
    assert {(each.status_code, has_cors(each)) for each in responses} == {(403, False)}
    assert "--allow-origin" in responses[-1].json()["error"]["message"]
    assert not has_cors(requests.get(f"{site.url}/v1/models", headers={"Origin": origin}))


def test_a_page_under_another_name_for_this_port_gets_no_model(site):
    host = "other.example:" + site.url.rpartition(":")[2]
    headers = {"Origin": f"http://{host}", "Host": host, "Sec-Fetch-Site": "same-origin"}
    assert site.post(BODY, headers=headers | AS_JSON).status_code == 403


@pytest.mark.parametrize(
    "headers",
    [
        {"Content-Type": "application/x-www-form-urlencoded"},  # curl -d
        OTHER | {"Content-Type": "application/json; charset=utf-8"},  # a proxy passed the preflight
        OTHER | {"Authorization": "Bearer none"},
        OTHER | {"Host": "other.example"},  # a page that the proxy serves itself
        OTHER | {"Sec-Fetch-Site": "same-origin"},
        {"Origin": "http://localhost:3000", "X-Forwarded-For": "127.0.0.1"} | AS_JSON,
    ],
)
def test_programs_and_proxies_are_served_without_cors(site, headers):
    response = site.post(BODY, headers=headers)
    assert (response.status_code, has_cors(response)) == (200, False)


def test_a_key_is_the_only_guard_needed_and_a_preflight_needs_none(llama_model):
    with serving(Engine(llama_model, threads=1), api_key="key") as site:
        assert preflight(site, "http://localhost").status_code == 200
        assert site.post(BODY, headers={"Origin": "http://localhost"}).headers[ALLOW]
        assert site.post(BODY, headers=OTHER).status_code == 401


def test_an_origin_without_its_scheme_is_refused_before_the_model_loads(capsys):
    assert execute(["serve", "-m", "absent.gguf", "--allow-origin", "app.example"]) == 1
    assert "'app.example' is no origin" in capsys.readouterr().err
