"""The routes, the API key and the OpenAPI page."""

import hashlib
import hmac
import os
from collections.abc import Awaitable, Callable, Iterable
from importlib.metadata import version
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, Header, Request, Response
from fastapi.security import APIKeyHeader, HTTPAuthorizationCredentials, HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.types import Scope

from ..anthropic import anthropic_card
from ..dispatcher import Dispatcher
from ..errors import ApiError
from ..responses import RESPONSES_URL
from ..routes import Route
from ..service import Service
from ..tokens import tokenizer_info
from ..writer import JSON, Json
from .exchange import Exchange, ServerState, error_response
from .metrics import Metrics
from .origins import Origins, origin_pattern
from .paths import PathAliases

__all__ = ["create_app"]

_REFERENCE = "#/components/schemas/{model}"
_Header = Annotated[str | None, Header()]


def create_app(
    service: Service,
    dispatcher: Dispatcher,
    queue: int = 64,
    api_key: str | None = None,
    allow_origins: Iterable[str] = (),
) -> FastAPI:
    """The ASGI app that gives the jobs of `service` to `dispatcher`, which the caller steps.

    `queue` requests may wait beyond the engine's slots. With an `api_key`, clients must send it.
    Pages of `allow_origins` may use the server, as may local ones; `*` in one stands for any text.
    """
    metrics = Metrics(dispatcher)
    state = ServerState(service, dispatcher, metrics, service.engine.parallel + queue)
    app = FastAPI(title="ailia-py", version=version("ailia-py"), redoc_url=None)
    api = APIRouter(dependencies=[] if api_key is None else [Depends(_key_check(api_key))])

    for url, route in state.routes.items():
        api.post(url, name=route.name, openapi_extra=_described(route))(_endpoint(state, url))

    @api.get(RESPONSES_URL + "/{response_id}", response_class=Response)
    async def retrieve_response(response_id: str, request: Request) -> Response:
        if request.query_params.get("stream") == "true":
            raise ApiError("a stored response is not streamed again", "stream")
        return Response(state.store.response(response_id), media_type=JSON)

    @api.delete(RESPONSES_URL + "/{response_id}")
    async def delete_response(response_id: str) -> Json:
        state.store.delete(response_id)
        return {"id": response_id, "object": "response.deleted", "deleted": True}

    @api.get("/v1/models")
    async def list_models(anthropic_version: _Header = None) -> Json:
        cards = service.cards()
        if anthropic_version:
            page = {"has_more": False, "first_id": cards[0]["id"], "last_id": cards[-1]["id"]}
            return {"data": list(map(anthropic_card, cards)), **page}
        return {"object": "list", "data": cards}

    @api.get("/v1/models/{name:path}")
    async def retrieve_model(name: str, anthropic_version: _Header = None) -> Json:
        """Unless adapters are served, any name is the loaded model's."""
        served = service.served_as(name)
        card = next(each for each in service.cards() if each["id"] == served)
        return anthropic_card(card) if anthropic_version else card

    @api.get("/tokenizer_info")
    async def describe_tokenizer() -> dict[str, Any]:
        return tokenizer_info(service)

    @api.get("/metrics", response_class=Response)
    async def prometheus_metrics() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.exception_handler(ApiError)
    async def refuse(request: Request, error: ApiError) -> Response:
        return _refusal(request.scope, error)

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {request.scope['path']}"
        return _refusal(request.scope, ApiError(message, status=error.status_code), error.headers)

    app.include_router(api)
    _add_schemas(app, *(route.body for route in state.routes.values()))
    allowed = origin_pattern(allow_origins)
    app.add_middleware(Origins, allowed=allowed, has_key=api_key is not None, refuse=_refusal)
    app.add_middleware(PathAliases, paths=list(app.openapi()["paths"]))
    return app


def _refusal(scope: Scope, error: ApiError, headers: Any = None) -> Response:
    return error_response(error, headers, scope["path"].removeprefix(scope.get("root_path", "")))


def _endpoint(state: ServerState, url: str) -> Callable[[], Awaitable[Response]]:
    async def exchange() -> Response:
        return Exchange(state, url)

    return exchange


def _key_check(api_key: str) -> Callable[..., Awaitable[None]]:
    expected = hashlib.sha256(os.fsencode(api_key)).digest()  # digests hide the key's length too

    async def check(
        bearer: Annotated[
            HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))
        ],
        plain: Annotated[str | None, Depends(APIKeyHeader(name="x-api-key", auto_error=False))],
    ) -> None:
        """Either will do: Claude Code may send another key beside ours."""
        offered = [bearer.credentials if bearer else "", plain or ""]
        digests = (hashlib.sha256(key.encode("latin-1")).digest() for key in offered)
        if not any(hmac.compare_digest(digest, expected) for digest in digests):
            message = (
                "the API key is missing or wrong; send Authorization: Bearer KEY, or x-api-key"
            )
            raise ApiError(message, status=401, code="invalid_api_key")

    return check


def _described(route: Route) -> dict[str, Any]:
    """FastAPI does not see these bodies, because an `Exchange` reads its own."""
    schema = {"$ref": _REFERENCE.format(model=route.body.__name__)}
    return {
        "requestBody": {"required": True, "content": {route.media_type: {"schema": schema}}},
        "responses": {
            "200": {"content": {"text/event-stream": {}}},
            "4XX": {"description": "An error object, whose message names the field."},
        },
    }


def _add_schemas(app: FastAPI, *bodies: type[BaseModel]) -> None:
    wanted: list[Any] = [(body, "validation") for body in bodies]
    _, schemas = models_json_schema(wanted, ref_template=_REFERENCE)
    components = app.openapi().setdefault("components", {})  # FastAPI keeps this document
    components.setdefault("schemas", {}).update(schemas["$defs"])
