"""In an HTTP worker: hands the routes whose state is the whole job's to the coordinator."""

from collections.abc import Iterator
from contextlib import closing, suppress
from functools import wraps
from http.client import HTTPConnection, HTTPException, HTTPResponse
from urllib.parse import quote

import orjson
from flask import Flask, Response, request

from nemo_inference.errors import EngineStoppedError
from nemo_inference.server.access import ADMIN
from nemo_inference.server.connections import MAX_UPLOAD_BYTES, REQUEST_ID, UPLOAD_PATH
from nemo_inference.server.context import current

_JOB_WIDE = "files", "batches", ADMIN, "metrics", "stats"  # blueprints and endpoints
_SENT = "Authorization", "X-Api-Key", "Content-Type"
_NOT_RETURNED = {"connection", "transfer-encoding", "date", "server", REQUEST_ID.lower()}
_CHUNK_BYTES = 1 << 18


def forward_job_wide_routes(app: Flask, port: int) -> None:
    """The coordinator serves the same app on this port of loopback, and checks the keys again."""
    for endpoint, view in app.view_functions.items():
        if endpoint.partition(".")[0] in _JOB_WIDE:
            app.view_functions[endpoint] = wraps(view)(lambda **_: _forward(port))


def _forward(port: int) -> Response:
    if request.path == UPLOAD_PATH:
        request.max_content_length = MAX_UPLOAD_BYTES
    headers = {name: request.headers[name] for name in _SENT if name in request.headers}
    headers |= {REQUEST_ID: current().id, "Content-Length": str(request.content_length or 0)}
    target = quote(request.path) + "?" + quote(request.query_string, safe="%&=+")
    connection = current().held.enter_context(closing(HTTPConnection("127.0.0.1", port, blocksize=_CHUNK_BYTES)))
    body = request.stream if request.content_length else None
    try:
        connection.request(request.method, target, body, headers)
        answer = connection.getresponse()
    except (OSError, HTTPException) as error:
        raise EngineStoppedError("the server is shutting down") from error
    returned = [(name, value) for name, value in answer.getheaders() if name.lower() not in _NOT_RETURNED]
    if answer.status < 400:
        return Response(_chunks(answer), answer.status, returned)
    with suppress(ValueError, KeyError):
        current().code = orjson.loads(data := answer.read())["error"]["code"]
    return Response(data, answer.status, returned)


def _chunks(answer: HTTPResponse) -> Iterator[bytes]:
    while chunk := answer.read(_CHUNK_BYTES):
        yield chunk
