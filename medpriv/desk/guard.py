"""Letting in only the operator's own browser."""

import secrets

from starlette.middleware.base import RequestResponseEndpoint
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

_HEADERS = {
    # No script runs, nothing is fetched, and no other page may frame this one.
    "Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'; img-src data:; "
    "form-action 'self'; frame-ancestors 'none'; base-uri 'none'",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
}


async def guard(token: str, request: Request, respond: RequestResponseEndpoint) -> Response:
    """Every address carries the token. A cookie would also go to this machine's other ports."""
    host, given = request.headers.get("host", ""), request.query_params.get("token", "")
    if host.partition(":")[0] not in ("127.0.0.1", "localhost"):
        fault = "The desk answers only on the machine that it runs on."
    elif request.headers.get("origin", f"http://{host}") != f"http://{host}":
        fault = "The desk takes no requests from other pages."
    elif not secrets.compare_digest(given.encode(), token.encode()):
        fault = "Open the whole address that medpriv desk printed. It changes at each start."
    else:
        (response := await respond(request)).headers.update(_HEADERS)
        return response
    return PlainTextResponse(fault, 403, _HEADERS)
