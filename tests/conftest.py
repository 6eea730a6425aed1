import gc
import inspect
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

from ailia_loaders.errors import FileAccessError

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=25,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.register_profile("quick", settings.get_profile("seeded"), max_examples=5)
settings.register_profile("slow", settings.get_profile("seeded"), max_examples=50)
settings.load_profile("seeded")
# Hypothesis also draws the literals of imported modules, so examples would depend on earlier tests.
providers._get_local_constants = lambda: providers._local_constants

TESTS = Path(__file__).parent

# `--quick` runs the first case of each test in these files, unless it has a large fixture, starts
# a process or is long. Other files are not even imported.
QUICK = {
    "batch": ["batch"],
    "chat": ["messages", "prompts", "template", "tools"],
    "cli": ["run"],
    "compat": ["llm"],
    "conformance": ["checks"],
    "convert": ["checkpoints", "vocabulary"],
    "cuda": ["cuda_devices"],
    "engine": ["cores", "engine", "misuse", "paged_cache", "reply"],
    "families": ["decoders", "lfm2"],
    "kernels": ["cpu_packed", "openmp", "quantize"],
    "loaders": ["gguf_file", "moved", "sources", "tokenizer"],
    "media": ["audio", "images", "media_sources"],
    "models": ["against_transformers"],
    "platforms": ["system"],
    "projectors": ["against_transformers"],
    "research": ["lora", "modules"],
    "server": ["replies"],
    "tools": ["run_tools"],
}
LARGE_FIXTURES = {"smollm", "smollm_large", "smolvlm", "shared"}
LONG = ("any_traffic",)
# These keep two threads in a worker that has one, so that parallel kernels are still run.
THREADED = ("tests/kernels/", "smollm_knows")


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="a short tier that downloads nothing")
    parser.addoption("--slow", action="store_true", help="also run the checks on large models")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: takes minutes, on a large model; needs --slow")
    if config.getoption("--quick"):
        settings.load_profile("quick")
    elif config.getoption("--slow"):
        settings.load_profile("slow")
    if config.getoption("numprocesses", None):
        # Waiting threads spin, so workers that each took every core would stall one another.
        os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_ignore_collect(collection_path, config):
    folder, name = collection_path.parent, collection_path.stem
    if config.getoption("--quick") and folder != TESTS and name.startswith("test_"):
        return name.removeprefix("test_") not in QUICK.get(folder.name, ()) or None
    return None


def _is_quick(item):
    return not (
        item.get_closest_marker("slow")
        or LARGE_FIXTURES.intersection(item.fixturenames)
        or any(word in item.nodeid for word in LONG)
        or "subprocess." in inspect.getsource(item.function)
    )


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    # The longest test goes first, so that no worker is left to run it alone at the end.
    items.sort(key=lambda item: item.path.name != "test_triton_interpreter.py")
    if config.getoption("--quick"):
        first_cases = {}
        for item in filter(_is_quick, items):
            # The tests beside this file have a cheap case for each module or page, and the
            # conformance suite one for each check.
            every_case = item.path.parent == TESTS or "test_check[capi-" in item.nodeid
            first_cases.setdefault(item.nodeid if every_case else item.nodeid.split("[")[0], item)
        kept = set(first_cases.values())
        config.hook.pytest_deselected(items=[item for item in items if item not in kept])
        items[:] = first_cases.values()


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks PyTorch, transformers and every test again


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("takes minutes on a large model; run with --slow")


@pytest.fixture(autouse=True)
def _two_threads(request):
    if not any(word in request.node.nodeid for word in THREADED):
        yield
        return
    from ailia_py.engine.threads import default_threads, using_threads

    with using_threads(max(default_threads(), 2)):
        yield


@pytest.fixture(scope="session")
def shared():
    """Reference material that is kept beside the checkout, not in it."""
    folder = Path(__file__).parents[2] / "shared"
    if not (folder / "gemma4").is_dir():
        pytest.skip("the Gemma 4 reference material (../shared) is absent")
    return folder


def _from_hub(repository, projector=False):
    from ailia_loaders.hub.sources import resolve_model, resolve_projector

    try:
        return (resolve_projector if projector else resolve_model)(repository)
    except FileAccessError as error:
        pytest.skip(f"{repository} cannot be downloaded: {error}")


@pytest.fixture(scope="session")
def smollm():
    return _from_hub("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def smollm_large():
    return _from_hub("HuggingFaceTB/SmolLM2-1.7B-Instruct")


@pytest.fixture(scope="session")
def smolvlm():
    """The model's path and the projector's."""
    repository = "HuggingFaceTB/SmolVLM-256M-Instruct"
    return _from_hub(repository), _from_hub(repository, projector=True)
