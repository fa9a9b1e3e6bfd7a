"""The Flask app."""

from functools import cache, partial
from typing import Any

from flask import Flask, Response, request
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from werkzeug.exceptions import NotFound
from werkzeug.routing import BaseConverter, Rule

from nemo_inference import __version__
from nemo_inference.errors import EngineStoppedError
from nemo_inference.frontend.frontend import Frontend
from nemo_inference.protocols.openai.batches.manager import Batches
from nemo_inference.protocols.openai.responses.store import ResponseStore
from nemo_inference.protocols.validation import MAX_LIST_LENGTH
from nemo_inference.server import access, context, openapi
from nemo_inference.server.admin_routes import admin_routes
from nemo_inference.server.batch_routes import batch_routes, file_routes
from nemo_inference.server.connections import MAX_BODY_BYTES
from nemo_inference.server.listener import READING_THREADS
from nemo_inference.server.metrics import Metrics
from nemo_inference.server.page import routes as page
from nemo_inference.server.policy import Policy
from nemo_inference.server.routes import anthropic_routes, nemo_routes, openai_routes, response_routes
from nemo_inference.server.wire import LONGEST_LIST, described, error_reply, reply


class _Anything(BaseConverter):
    """A model's name may be a path, with a slash anywhere."""

    regex = ".+"
    part_isolating = False


class _App(Flask):
    def ensure_sync(self, func: Any) -> Any:
        """No view is a coroutine, and Flask would ask that of each hook in each request."""
        return func


def create_app(
    frontend: Frontend,
    policy: Policy,
    batches: Batches | None = None,
    responses: ResponseStore | None = None,
    logs_requests: bool = True,
) -> Flask:
    app = _App(__name__, static_folder=None)
    app.config["MAX_CONTENT_LENGTH"] = MAX_BODY_BYTES
    app.config[LONGEST_LIST] = max(MAX_LIST_LENGTH, frontend.prompts.longest_prompt)
    app.url_map.converters["anything"] = _Anything
    app.register_error_handler(Exception, error_reply)
    numbers = Metrics(frontend.engine, frontend.name)
    context.track(app, policy, numbers.count if logs_requests else None)
    access.guard(app, policy)
    context.limit_threads(app, frontend.engine.buffer.capacity + READING_THREADS)
    app.register_blueprint(nemo_routes(frontend))
    app.register_blueprint(openai_routes(frontend))
    app.register_blueprint(response_routes(frontend, responses or ResponseStore()))
    app.register_blueprint(anthropic_routes(frontend))
    if policy.admin_key:
        app.register_blueprint(admin_routes(frontend))
    if batches:
        app.register_blueprint(file_routes(batches))
        app.register_blueprint(batch_routes(batches))

    @app.get("/health")
    def health() -> Response:
        """200 while the engine can generate."""
        if not frontend.engine.healthy:
            raise EngineStoppedError("the engine has stopped, or is about to")
        if not frontend.engine.buffer.has_replica:
            raise EngineStoppedError("no replica answers")
        return reply({"status": "ok"})

    @app.get("/livez")
    def livez() -> Response:
        """200 while the process answers, even if it is shutting down."""
        return reply({"status": "ok"})

    @app.get("/version")
    def version() -> Response:
        """The server's version."""
        return reply({"version": __version__})

    @app.get("/metrics")
    @described(answers="text/plain")
    def metrics() -> Response:
        """Counts and times, for Prometheus."""
        return Response(numbers.text(), content_type=CONTENT_TYPE_PLAIN_0_0_4)

    @app.get("/stats")
    def stats() -> Response:
        """The same at a glance."""
        return reply(numbers.glance() | {"engine": frontend.description})

    @app.get("/openapi.json")
    def description() -> Response:
        """This description."""
        return reply(document())

    rules = [*app.url_map.iter_rules()]
    document = cache(partial(openapi.document, app, rules, policy))
    app.register_error_handler(NotFound, partial(_not_found, rules))
    app.register_blueprint(page.blueprint(frontend))  # last, because it is no part of the API's description
    return app


def _not_found(rules: list[Rule], error: Exception) -> Response:
    if request.url_rule:  # a file that the page lacks, for which no key was asked
        return error_reply(NotFound(f"there is no {request.path:.200}"))
    paths = ", ".join(dict.fromkeys(map(openapi.path_of, rules)))
    note = " and serves no embeddings" if request.path.endswith("/embeddings") else ""
    return error_reply(NotFound(f"this server has no route {request.path:.200}{note}; its routes are {paths}"))
