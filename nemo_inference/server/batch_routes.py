"""`/v1/files` and `/v1/batches`."""

from contextlib import ExitStack
from typing import IO, Any

from flask import Blueprint, Response, request
from werkzeug.formparser import FormDataParser
from werkzeug.wsgi import FileWrapper

from nemo_inference.errors import InvalidRequestError
from nemo_inference.jobs.disk import storage_errors
from nemo_inference.jobs.state import Draft, Json, State
from nemo_inference.protocols.openai.batches.manager import Batches
from nemo_inference.protocols.openai.batches.requests import BatchBody, BatchPage, FilePage, Upload
from nemo_inference.protocols.validation import from_parsed
from nemo_inference.server.connections import MAX_UPLOAD_BYTES, UPLOAD_PATH
from nemo_inference.server.context import current
from nemo_inference.server.wire import described, reply, takes

_CHUNK_BYTES = 1 << 18


def file_routes(batches: Batches) -> Blueprint:
    routes = Blueprint("files", __name__)

    @routes.post(UPLOAD_PATH)
    @described(form=Upload)
    def upload() -> Response:
        """Store a file of requests."""
        return reply(_store_upload(batches.state, _owner(batches)))

    @routes.get("/v1/files")
    @described(query=FilePage)
    def files() -> Response:
        """List the caller's files."""
        page = from_parsed(FilePage, request.args.to_dict())
        found = batches.state.page("files", _owner(batches), page.limit + 1, page.after, page.order, page.purpose)
        return _page(found, page.limit)

    @routes.get("/v1/files/<id>")
    def file(id: str) -> Response:
        """Describe a file."""
        return reply(batches.state.get("files", _owner(batches), id))

    @routes.get("/v1/files/<id>/content")
    @described(answers="application/octet-stream")
    def content(id: str) -> Response:
        """Give a file's bytes."""
        size = batches.state.get("files", _owner(batches), id)["bytes"]
        with storage_errors():
            chunks = FileWrapper(batches.state.path(id).open("rb"), _CHUNK_BYTES)
        headers = {"Content-Length": size, "X-Content-Type-Options": "nosniff"}
        return Response(chunks, mimetype="application/octet-stream", headers=headers)

    @routes.delete("/v1/files/<id>")
    def delete(id: str) -> Response:
        """Delete a file."""
        batches.state.get("files", _owner(batches), id)
        batches.state.delete_file(id)
        return reply({"id": id, "object": "file", "deleted": True})

    return routes


def batch_routes(batches: Batches) -> Blueprint:
    routes = Blueprint("batches", __name__)

    @routes.post("/v1/batches")
    @takes(BatchBody)
    def create(body: BatchBody) -> Response:
        """Answer a file's requests, with the capacity that is idle."""
        if batches.state.get("files", _owner(batches), body.input_file_id, "input_file_id")["purpose"] != "batch":
            raise InvalidRequestError("input_file_id", "it is a batch's output")
        asked, expiry = body.model_dump(exclude={"output_expires_after"}), body.output_expires_after
        return reply(batches.create(_owner(batches), asked, expiry.seconds if expiry else None))

    @routes.get("/v1/batches")
    @described(query=BatchPage)
    def every_batch() -> Response:
        """List the caller's batches, the newest first."""
        page = from_parsed(BatchPage, request.args.to_dict())
        found = batches.state.page("batches", _owner(batches), page.limit + 1, page.after)
        return _page(list(map(batches.shown, found)), page.limit)

    @routes.get("/v1/batches/<id>")
    def batch(id: str) -> Response:
        """Describe a batch."""
        return reply(batches.shown(batches.state.get("batches", _owner(batches), id)))

    @routes.post("/v1/batches/<id>/cancel")
    def cancel(id: str) -> Response:
        """Stop a batch, and keep what it has answered."""
        return reply(batches.cancel(_owner(batches), id))

    return routes


def _owner(batches: Batches) -> str:
    return batches.owner(current().key)


def _page(found: list[Json], limit: int) -> Response:
    data = found[:limit]
    first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
    return reply({"object": "list", "data": data, "first_id": first, "last_id": last, "has_more": len(found) > limit})


def _store_upload(state: State, owner: str) -> Json:
    """The form's file is written straight to its place."""
    request.max_content_length = MAX_UPLOAD_BYTES
    drafts: list[Draft] = []
    with ExitStack() as stack:

        def place(*_: Any, **__: Any) -> IO[bytes]:
            if drafts:
                raise InvalidRequestError("file", "a request has one file")
            drafts.append(stack.enter_context(state.draft()))
            return drafts[0].file

        parser = FormDataParser(place, request.max_form_memory_size, silent=False, max_form_parts=16)
        try:
            _, form, files = parser.parse(
                request.stream, request.mimetype, request.content_length, request.mimetype_params
            )
        except ValueError:
            raise InvalidRequestError("body", "it is not a valid multipart form") from None
        if "file" not in files:
            raise InvalidRequestError("file", "send it as a file of that name in a multipart form")
        upload = from_parsed(Upload, form.to_dict() | {"file": files["file"].filename or ""})
        file = state.seal(drafts[0], upload.file, upload.purpose, upload.seconds)
        state.add_file(owner, file)
        return file
