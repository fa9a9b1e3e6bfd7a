"""The OpenAPI description, made from the app's routes and the schemas that check their bodies."""

import re
from typing import Any

from flask import Flask
from pydantic.json_schema import models_json_schema
from werkzeug.routing import Rule

from nemo_inference import __version__
from nemo_inference.server.access import ADMIN, open_routes
from nemo_inference.server.policy import Policy

_ERROR = {
    "type": "object",
    "required": ["error"],
    "properties": {
        "error": {
            "type": "object",
            "required": ["message", "type", "param", "code"],
            "properties": {
                **{name: {"type": "string"} for name in ("message", "type", "code")},
                "param": {"type": ["string", "null"]},
            },
        }
    },
}


def document(app: Flask, rules: list[Rule], policy: Policy) -> dict[str, Any]:
    bodies = {name: schema for name, view in app.view_functions.items() if (schema := getattr(view, "schema", None))}
    references, definitions = models_json_schema(
        [(body, "validation") for body in bodies.values()], ref_template="#/components/schemas/{model}"
    )
    paths: dict[str, dict[str, Any]] = {}
    for rule in rules:
        view = app.view_functions[rule.endpoint]
        answers = {view.answers: {}} if hasattr(view, "answers") else _json({"type": "object"})
        operation: dict[str, Any] = {
            "summary": view.__doc__,
            "parameters": [
                {"name": name, "in": "path", "required": True, "schema": {"type": "string"}} for name in rule.arguments
            ],
            "responses": {
                "200": {"description": "The answer.", "content": answers},
                "default": {"description": "An error.", "content": _json({"$ref": "#/components/schemas/Error"})},
            },
        }
        if rule.endpoint.startswith(f"{ADMIN}.") or (policy.api_key and rule.endpoint not in open_routes(policy)):
            operation["security"] = [{"key": []}]
        if query := getattr(view, "query", None):
            fields = query.model_json_schema()["properties"].items()
            operation["parameters"] += [{"name": name, "in": "query", "schema": schema} for name, schema in fields]
        if form := getattr(view, "form", None):
            content = {"multipart/form-data": {"schema": form.model_json_schema()}}
            operation["requestBody"] = {"required": True, "content": content}
        if body := bodies.get(rule.endpoint):
            operation["requestBody"] = {"required": True, "content": _json(references[body, "validation"])}
            if "stream" in body.model_fields:
                answers["text/event-stream"] = {"schema": {"type": "string"}}
        methods = sorted((rule.methods or set()) - {"HEAD", "OPTIONS"})
        path = paths.setdefault(path_of(rule), {})
        path |= {method.lower(): operation for method in methods}
    return {
        "openapi": "3.1.0",
        "info": {"title": "nemo-inference", "version": __version__},
        "paths": paths,
        "components": {
            "schemas": definitions["$defs"] | {"Error": _ERROR},
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }


def path_of(rule: Rule) -> str:
    return re.sub(r"<(?:\w+:)?(\w+)>", r"{\1}", rule.rule)


def _json(schema: dict[str, Any]) -> dict[str, Any]:
    return {"application/json": {"schema": schema}}
