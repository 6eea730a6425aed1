"""The routes, the API key and the OpenAPI page."""

import hashlib
import hmac
import os
from collections.abc import Awaitable, Callable
from importlib.metadata import version
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException

from ..dispatcher import Dispatcher
from ..errors import ApiError
from ..routes import Route
from ..service import Service
from .exchange import Exchange, ServerState, error_response
from .metrics import Metrics

__all__ = ["create_app"]

_REFERENCE = "#/components/schemas/{model}"


def create_app(
    service: Service, dispatcher: Dispatcher, queue: int = 64, api_key: str | None = None
) -> FastAPI:
    """The ASGI app that gives the jobs of `service` to `dispatcher`, which the caller steps.

    `queue` requests may wait beyond the engine's slots. With an `api_key`, clients must send it.
    """
    metrics = Metrics(dispatcher)
    state = ServerState(service, dispatcher, metrics, service.engine.parallel + queue)
    app = FastAPI(title="ailia-py", version=version("ailia-py"), redoc_url=None)
    api = APIRouter(dependencies=[] if api_key is None else [Depends(_key_check(api_key))])

    for url, route in state.routes.items():
        api.post(url, name=route.name, openapi_extra=_described(route))(_endpoint(state, url))

    @api.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        return {"object": "list", "data": [service.card()]}

    @api.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> dict[str, Any]:
        """Any name is the loaded model's."""
        return service.card()

    @api.get("/metrics", response_class=Response)
    async def prometheus_metrics() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.exception_handler(ApiError)
    async def refuse(request: Request, error: ApiError) -> Response:
        return error_response(error)

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {request.scope['path']}"
        return error_response(ApiError(message, status=error.status_code), error.headers)

    app.include_router(api)
    _add_schemas(app, *(route.body for route in state.routes.values()))
    return app


def _endpoint(state: ServerState, url: str) -> Callable[[], Awaitable[Response]]:
    async def exchange() -> Response:
        return Exchange(state, url)

    return exchange


def _key_check(api_key: str) -> Callable[..., Awaitable[None]]:
    expected = hashlib.sha256(os.fsencode(api_key)).digest()  # digests hide the key's length too

    async def check(
        given: Annotated[
            HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))
        ],
    ) -> None:
        offered = given.credentials.encode("latin-1") if given else b""
        if not hmac.compare_digest(hashlib.sha256(offered).digest(), expected):
            message = "the API key is missing or wrong; send Authorization: Bearer KEY"
            raise ApiError(message, status=401, code="invalid_api_key")

    return check


def _described(route: Route) -> dict[str, Any]:
    """FastAPI does not see these bodies, because an `Exchange` reads its own."""
    schema = {"$ref": _REFERENCE.format(model=route.body.__name__)}
    return {
        "requestBody": {"required": True, "content": {route.media_type: {"schema": schema}}},
        "responses": {
            "200": {"content": {"text/event-stream": {}}},
            "4XX": {"description": "OpenAI's error object; its `param` names the field."},
        },
    }


def _add_schemas(app: FastAPI, *bodies: type[BaseModel]) -> None:
    wanted: list[Any] = [(body, "validation") for body in bodies]
    _, schemas = models_json_schema(wanted, ref_template=_REFERENCE)
    components = app.openapi().setdefault("components", {})  # FastAPI keeps this document
    components.setdefault("schemas", {}).update(schemas["$defs"])
