"""The page at `/`: its files, which hold nothing of the server's, and so need no key."""

from functools import partial
from importlib.resources import files

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_SCRIPTS = "main", "api", "chat", "dom", "markdown", "memory"
PATHS = {"/": "index.html"} | {
    f"/page/{name}": name for name in ("style.css", "icon.svg", *(f"{x}.js" for x in _SCRIPTS))
}
# Nothing runs or loads but its own files, and no text can be assigned as markup.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "content-security-policy": _POLICY,
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-cache",
}


def table() -> list[Route]:
    folder = files(__name__)
    return [
        Route(path, partial(_send, (folder / name).read_bytes(), _TYPES[name.rpartition(".")[2]]))
        for path, name in PATHS.items()
    ]


async def _send(content: bytes, kind: str, request: Request) -> Response:
    return Response(content, headers=_HEADERS, media_type=kind)
