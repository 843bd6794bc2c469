"""The chat page's files, and the routes that only it calls."""

from dataclasses import asdict
from importlib.resources import files
from pathlib import PurePath

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from pydantic import Field

from hotcold.chat.values import Json
from hotcold.server.bodies import Bodies
from hotcold.server.catalog import Catalog
from hotcold.server.fields import Fields
from hotcold.server.markdown import render
from hotcold.server.metrics import UNITS
from hotcold.server.offers import LanguageOffer
from hotcold.server.settings import LONGEST_MARKDOWN

_KINDS = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",  # or a link in a reply would be looked up without a click
    "Cache-Control": "no-cache",
}


class MarkdownFields(Fields):
    text: str = Field(max_length=LONGEST_MARKDOWN)


def markdown(body: bytes) -> JSONResponse:
    return JSONResponse(render(MarkdownFields.parse(body).text)._asdict())


def add_page(app: FastAPI, catalog: Catalog, bodies: Bodies) -> list[str]:
    """Returns the paths of the files."""
    offers = {offer.name: offer for offer in catalog.language_models}

    @app.post("/markdown")
    async def rendered(request: Request) -> Response:
        async with bodies.reading(request) as run:
            return await run(markdown)

    @app.get("/activity")
    async def activity(model: str = "") -> Response:
        offer = offers.get(model) or next(iter(offers.values()), None)
        report = {"models": list(offers)} | (_activity(offer) if offer else {"model": None})
        return JSONResponse(report)  # FastAPI's own encoder is slow for thousands of numbers

    paths = []
    for file in (files("hotcold.server") / "page").iterdir():
        if kind := _KINDS.get(PurePath(file.name).suffix):
            paths.append("/" + file.name.removeprefix("index.html"))
            _add_file(app, paths[-1], file.read_bytes(), kind)
    return paths


def _activity(offer: LanguageOffer) -> Json:
    service, sampling = offer.running, asdict(offer.sampling)
    done = service.batcher.engine.activity if service else None
    layers = done.layers.tolist() if done else [[0] * len(UNITS)] * offer.layers
    report: Json = {
        "model": offer.name,
        "loaded": service is not None,
        "chat": offer.has_chat_template,
        "context": offer.context or 0,
        "sampling": {name: value for name, value in sampling.items() if value is not None},
        "layers": [dict(zip(UNITS, layer, strict=True)) for layer in layers],
    }
    if service and done and service.model.config.routed and (firings := done.firings):
        picks, hot = firings.profile.counts, firings.hot.astype(int)
        report["experts"] = {"picks": picks.tolist(), "on_gpu": hot.tolist()}
    return report


def _add_file(app: FastAPI, path: str, content: bytes, kind: str) -> None:
    @app.get(path)
    async def get() -> Response:
        return Response(content, media_type=kind, headers=_HEADERS)
