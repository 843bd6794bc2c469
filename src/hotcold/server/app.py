"""The ASGI application: every route, for one `Service`."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException

from hotcold.chat.values import Json
from hotcold.errors import Error
from hotcold.server import anthropic, chat_completions, chat_page, openai, responses, upstream
from hotcold.server.bodies import Bodies
from hotcold.server.gate import Gate
from hotcold.server.refusal import Refusal, error_response
from hotcold.server.reply import Reply
from hotcold.server.request_log import LogRequests
from hotcold.server.service import Service

Handler = Callable[[Service, bytes], Response]

POSTS: dict[str, Handler] = {
    "/v1/chat/completions": chat_completions.ChatCompletion,
    "/v1/completions": openai.Completion,
    "/v1/responses": responses.ModelResponse,
    "/v1/messages": anthropic.Message,
    "/v1/messages/count_tokens": anthropic.count_tokens,
    "/completion": upstream.Completion,
    "/tokenize": upstream.tokenize,
    "/detokenize": upstream.detokenize,
    "/markdown": chat_page.markdown,
}
_ROUTES = f"POST {', '.join(POSTS)}, and GET /v1/models, /health and /metrics"
_POLLED = ("/health", "/metrics", "/activity", "/markdown")
_SAVE_EVERY = 60  # seconds


def create_app(service: Service) -> FastAPI:
    """The application closes the service when it shuts down."""

    async def keep_saving() -> None:
        while service.profile:
            await asyncio.sleep(_SAVE_EVERY)
            await run_in_threadpool(service.save_profile)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        saving = asyncio.create_task(keep_saving())
        yield
        saving.cancel()
        await run_in_threadpool(service.close)

    # FastAPI's documentation pages would load scripts from another site.
    app = FastAPI(openapi_url=None, lifespan=lifespan)
    bodies = Bodies(service.settings, service.memory)
    for path, handler in POSTS.items():
        _add_post(app, service, bodies, path, handler)
    page_files = chat_page.add_page(app, service)
    _add_reports(app, service)

    async def refuse(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException) and error.status_code == 404:
            error = Refusal(f"hotcold has no such route. It has {_ROUTES}", status=404)
        return error_response(error, request.url.path)

    for caught in (Error, HTTPException, Exception):
        app.add_exception_handler(caught, refuse)
    settings = service.settings
    app.add_middleware(Gate, settings, frozenset({"/health", *page_files}))
    if settings.origins:  # around the gate, since a browser's preflight has no API key
        app.add_middleware(CORSMiddleware, settings.origins, ("GET", "POST"), ("*",))
    app.add_middleware(LogRequests, service.metrics.responses, frozenset({*_POLLED, *page_files}))
    return app


def _add_post(app: FastAPI, service: Service, bodies: Bodies, path: str, handler: Handler) -> None:
    @app.post(path)
    async def post(request: Request) -> Response:
        def handle(body: bytes) -> Response:
            if isinstance(handler, type) and issubclass(handler, Reply):
                service.check_room()  # before any work is spent on it
            return handler(service, body)

        return await bodies.handle(request, handle)


def _add_reports(app: FastAPI, service: Service) -> None:
    model = {
        "id": service.name,
        "object": "model",
        "created": service.created,
        "owned_by": "hotcold",
        "max_model_len": service.model.context,
    }

    @app.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [model]}

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Json:
        if name != service.name:
            message = f"the only model here is {service.name}"
            raise Refusal(message, "model", status=404, code="model_not_found")
        return model

    @app.get("/health")
    async def health() -> Json:
        await asyncio.to_thread(service.model.check_weights)  # requests may fill the other pool
        return {"status": "ok"}

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)
