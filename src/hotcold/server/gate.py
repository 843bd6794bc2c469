"""Who may call the server."""

import ipaddress
from secrets import compare_digest

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from hotcold.server.refusal import Refusal, error_response
from hotcold.server.settings import Settings, host_of

_LOCAL_NAMES = ("localhost", "host.docker.internal", "host.containers.internal")


class Gate:
    """Middleware. `public` lists the paths that need no API key."""

    def __init__(self, app: ASGIApp, settings: Settings, public: frozenset[str]) -> None:
        self._app, self._settings, self._public = app, settings, public
        self._names = {*_LOCAL_NAMES, *map(host_of, settings.origins)} - {""}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http":
            path = scope["path"].removeprefix(scope.get("root_path", "").rstrip("/"))
            if refusal := self._check(Headers(scope=scope), path):
                app = error_response(refusal, path)
        await app(scope, receive, send)

    def _check(self, headers: Headers, path: str) -> Refusal | None:
        settings, host, origin = self._settings, headers.get("host", ""), headers.get("origin")
        # Any site can point its own name at 127.0.0.1, and would then count as the same origin.
        if settings.local and host and not self._is_local(host_of(f"//{host}")):
            return Refusal(f"{host} is not a name of this server: see --allow-origin", status=403)
        # CORS headers only hide the answer; a browser still sends a plain POST from any page.
        foreign = origin is not None and origin.partition("://")[2] != host
        if foreign and not {origin, "*"} & {*settings.origins}:
            return Refusal(f"pages from {origin} have no access: see --allow-origin", status=403)
        if settings.api_key and path not in self._public:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            # The second is Anthropic's. Its clients may send both, with anything in one of them.
            given = (key if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
            wanted = settings.api_key.encode()
            if not any(compare_digest(each.strip().encode(), wanted) for each in given):
                message = "the API key is missing or wrong"
                return Refusal(message, status=401, code="invalid_api_key")
        return None

    def _is_local(self, name: str) -> bool:
        try:
            ipaddress.ip_address(name)
        except ValueError:
            return name in self._names or name.endswith(".localhost")
        return True
