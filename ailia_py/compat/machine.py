"""The calls that need no handle. They describe this machine, or the one that a script sets."""

from ailia_py.compat.backends import Backend, backend_at, list_backends, refuse_qnn
from ailia_py.compat.scripting.call_log import NO_HANDLE
from ailia_py.compat.scripting.harness import current
from ailia_py.errors import InvalidInputError

__all__ = [
    "backend",
    "backend_count",
    "backend_name",
    "device_name",
    "qnn_model_name",
    "require_qnn",
]


def backend_count() -> int:
    with NO_HANDLE.making("GetBackendCount") as call:
        backends = list_backends() if (scripted := _scripted()) is None else scripted
        listed = [{"name": each.name, "device": each.description} for each in backends]
        call.result = {"count": len(backends), "backends": listed}
        return len(backends)


def backend_name(index: int) -> str:
    with NO_HANDLE.making("GetBackendName", index=index) as call:
        return call.result.setdefault("name", backend(index).name)


def device_name(index: int) -> str:
    with NO_HANDLE.making("GetBackendDeviceName", index=index) as call:
        return call.result.setdefault("name", backend(index).description)


def qnn_model_name() -> str:
    with NO_HANDLE.making("GetQNNModelName") as call:
        return call.result.setdefault("name", require_qnn())


def backend(index: int) -> Backend:
    if (scripted := _scripted()) is None:
        return backend_at(index)
    if not 0 <= index < len(scripted):
        raise InvalidInputError(f"there is no backend {index}; the script has {len(scripted)}")
    return scripted[index]


def require_qnn() -> str:
    """The name of the QNN model. Only a script can have one."""
    script = current().script
    return (script and script.setting("qnn_model")) or refuse_qnn()


def _scripted() -> list[Backend] | None:
    if (script := current().script) is None:
        return None
    return [Backend(name, device, "cpu") for name, device in script.setting("backends")]
