"""The page's files, and what it needs to know beyond `/v1/models`."""

from dataclasses import asdict
from pathlib import Path

from flask import Blueprint, Response, abort, request

from nemo_inference.errors import InvalidRequestError
from nemo_inference.frontend.frontend import Frontend
from nemo_inference.server.access import LOGIN
from nemo_inference.server.connections import MAX_BODY_BYTES
from nemo_inference.server.page.preset import PRESET, Preset
from nemo_inference.server.wire import reply
from nemo_inference.tokenization.chat import Conversation

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_CONTENT_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self' data:",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # with the next, no script can turn a string into markup
    "trusted-types 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_CONTENT_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def blueprint(frontend: Frontend) -> Blueprint:
    routes = Blueprint("page", __name__)
    files = {path.name: path for path in Path(__file__).with_name("static").iterdir() if path.suffix in _TYPES}

    @routes.get("/")
    @routes.get("/page/<name>")
    def file(name: str = "index.html") -> Response:
        # Not `send_file`, whose replies skip `call_on_close`, and so would never close their request contexts.
        path = files.get(name) or abort(404)
        response = Response(path.read_bytes(), headers=_HEADERS, mimetype=_TYPES[path.suffix])
        response.add_etag()
        response.make_conditional(request)
        return response

    @routes.get("/page/preset.json")
    def preset() -> Response:
        login = request.environ.get(LOGIN)
        facts = {"chatProblem": _chat_problem(frontend), "mostBytes": MAX_BODY_BYTES, "login": login and login.username}
        return reply(asdict(request.environ.get(PRESET, Preset())) | facts)

    return routes


def _chat_problem(frontend: Frontend) -> str | None:
    try:
        frontend.prompts.chat.template.render(Conversation([{"role": "user", "content": "Hello"}]))
    except InvalidRequestError as error:
        return str(error).removeprefix("messages: ")
    return None
