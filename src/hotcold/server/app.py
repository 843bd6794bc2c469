"""The ASGI application: every route, for the models of a `Catalog`."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.routing import Route

from hotcold.chat.values import Json
from hotcold.errors import Error
from hotcold.server import anthropic, chat_completions, chat_page, openai, responses, upstream
from hotcold.server.bodies import Bodies
from hotcold.server.catalog import Catalog
from hotcold.server.embeddings import embed
from hotcold.server.gate import Gate
from hotcold.server.metrics import Metrics
from hotcold.server.offers import Offer
from hotcold.server.refusal import Refusal, error_response
from hotcold.server.request_log import LogRequests
from hotcold.server.residency import Residency
from hotcold.server.routing import ModelRoute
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
}
_EMBEDDINGS = "/v1/embeddings"
_ROUTES = f"POST {', '.join([*POSTS, _EMBEDDINGS])}, and GET /v1/models, /health and /metrics"
_POLLED = ("/health", "/metrics", "/activity", "/markdown")
_SAVE_EVERY = 60  # seconds


def create_app(catalog: Catalog) -> FastAPI:
    """The application closes the models when it shuts down. `state.residency` has their load."""
    settings, residency = catalog.settings, Residency(catalog)

    async def keep_saving() -> None:
        while settings.live_profile:
            await asyncio.sleep(_SAVE_EVERY)
            await run_in_threadpool(_save_profile, catalog)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        tasks = [asyncio.create_task(work) for work in (keep_saving(), residency.keep())]
        yield
        for task in tasks:
            task.cancel()
        await residency.close()

    # FastAPI's documentation pages would load scripts from another site.
    app = FastAPI(openapi_url=None, lifespan=lifespan)
    app.state.residency = residency
    bodies = Bodies(settings, catalog.memory)
    route = partial(ModelRoute, catalog, residency, bodies)
    for path, handler in POSTS.items():
        app.router.routes.append(Route(path, route(handler), methods=["POST"]))
    app.router.routes.append(Route(_EMBEDDINGS, route(embed, embeds=True), methods=["POST"]))
    page_files = chat_page.add_page(app, catalog, bodies)
    metrics = _add_reports(app, catalog, residency)

    async def refuse(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException) and error.status_code == 404:
            error = Refusal(f"hotcold has no such route. It has {_ROUTES}", status=404)
        return error_response(error, request.url.path)

    for caught in (Error, HTTPException, Exception):
        app.add_exception_handler(caught, refuse)
    app.add_middleware(Gate, settings, frozenset({"/health", *page_files}))
    if settings.origins:  # around the gate, since a browser's preflight has no API key
        app.add_middleware(CORSMiddleware, settings.origins, ("GET", "POST"), ("*",))
    app.add_middleware(LogRequests, metrics.responses, frozenset({*_POLLED, *page_files}))
    return app


def _save_profile(catalog: Catalog) -> None:
    for offer in catalog.language_models:
        if service := offer.running:
            service.save_profile()


def _add_reports(app: FastAPI, catalog: Catalog, residency: Residency) -> Metrics:
    """None of these loads a model, or keeps one loaded."""

    def entry(offer: Offer) -> Json:
        return {
            "id": offer.name,
            "object": "model",
            "created": offer.created,
            "owned_by": "hotcold",
            "max_model_len": offer.context,
        }

    def state(name: str) -> tuple[bool, int]:
        offer = catalog.named(name)
        return bool(offer.running), sum(ticket.offer is offer for ticket in residency.waiting)

    metrics = Metrics({offer.name: offer.metrics for offer in catalog.offers}, state)

    @app.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": list(map(entry, catalog.offers))}

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Json:
        return entry(catalog.named(name))

    @app.get("/health")
    async def health() -> Json:
        """Among several models, one that fails leaves the server of use."""
        first, *others = catalog.offers
        if not (others or first.running or residency.load or await residency.may_load(first)):
            raise Refusal("the model cannot be loaded again", status=503)
        if not others and isinstance(service := first.running, Service):
            await asyncio.to_thread(service.model.check_weights)  # requests may fill the other pool
        return {"status": "ok"}

    @app.get("/metrics")
    async def scrape() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return metrics
