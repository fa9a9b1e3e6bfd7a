"""API keys, the page's login, CORS, and the Host check against DNS rebinding."""

import hashlib
import hmac
import ipaddress
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from flask import Flask, Response, request
from werkzeug.exceptions import Forbidden, Unauthorized

from nemo_inference.server.connections import REQUEST_ID, UPLOAD_PATH
from nemo_inference.server.context import current
from nemo_inference.server.listener import LOOPBACK_NAME
from nemo_inference.server.policy import Policy
from nemo_inference.server.wire import error_reply

LOGIN = "nemo_inference.login"  # in a request's environment, if its port has one

ADMIN = "admin"  # the blueprint whose routes take the admin key

_PAGE_FILES = "page.file"  # the same on every server. The page itself asks for a key, and shows what is refused
_PROBES = "health", "livez"


@dataclass(frozen=True)
class Login:
    username: str
    password: str = field(repr=False)


def open_routes(policy: Policy) -> set[str]:
    """The endpoints that need no API key."""
    return {*_PROBES, _PAGE_FILES, *["metrics"] * policy.public_metrics}


def guard(app: Flask, policy: Policy) -> None:
    keys = list(map(_digest, policy.api_key))
    admin_keys = [_digest(policy.admin_key)] if policy.admin_key else []
    origins = {origin.lower().removesuffix("/") for origin in policy.allow_origin}
    keyless = open_routes(policy)
    hosts = {urlsplit(origin).hostname for origin in origins} - {None}

    def granted_origin() -> str | None:
        origin = request.headers.get("Origin")
        return origin if origin and not origins.isdisjoint(["*", origin.lower()]) else None

    @app.before_request
    def check() -> Response | None:
        # A page can reach loopback through a name of its own, or send a plain POST, which needs no permission.
        host, origin = request.headers.get("Host", "").lower(), request.headers.get("Origin")
        if (own := request.environ.get(LOOPBACK_NAME)) and host and not _is_local(host, {own, *hosts}):
            raise Forbidden("Host: this server is on loopback; for a proxy's name, give its origin to --allow-origin")
        is_foreign = origin and origin.lower().partition("://")[2] != host
        if is_foreign and not granted_origin() and request.endpoint != _PAGE_FILES:
            raise Forbidden("Origin: pages from there have no access; --allow-origin grants it")
        if request.method == "OPTIONS" and granted_origin() and "Access-Control-Request-Method" in request.headers:
            return _preflight()
        if ADMIN in request.blueprints:
            if not _which_key(admin_keys, request.headers.get("Authorization", "")):
                raise Unauthorized("this route needs the server's admin key, in the header 'Authorization: Bearer KEY'")
        elif keys and request.endpoint not in keyless:
            # A login never stands in for a key, and one header cannot hold both.
            if not (key := _which_key(keys, request.headers.get("Authorization", "")) or _which_x_api_key(keys)):
                raise Unauthorized("this server needs one of its API keys, in the header 'Authorization: Bearer KEY'")
            current().key = key
        elif (login := request.environ.get(LOGIN)) and request.endpoint not in _PROBES:
            return _challenge(login)
        return None

    @app.after_request
    def grant(response: Response) -> Response:
        if origins:
            response.vary.add("Origin")
        if origin := granted_origin():
            response.headers["Access-Control-Allow-Origin"] = origin
            response.headers["Access-Control-Expose-Headers"] = f"{REQUEST_ID}, Retry-After"
        return response


def _is_local(host: str, names: set[str | None]) -> bool:
    with suppress(ValueError):
        name = (urlsplit(f"//{host}").hostname or "").removesuffix(".")
        if name in names or name.rpartition(".")[2] == "localhost":
            return True
        return (address := ipaddress.ip_address(name)).is_loopback or address.is_unspecified
    return False


def _preflight() -> Response:
    """Answers a CORS preflight request, with which browsers send no key."""
    headers = {
        "Access-Control-Allow-Methods": "GET, POST, PUT, DELETE",
        "Access-Control-Allow-Headers": request.headers.get("Access-Control-Request-Headers", ""),
        "Access-Control-Max-Age": "600",
    }
    return Response(status=204, headers=headers)


def has_key(policy: Policy, authorization: str) -> bool:
    """Also true if the server has no keys."""
    return not policy.api_key or bool(_which_key(list(map(_digest, policy.api_key)), authorization))


def _which_key(keys: list[bytes], authorization: str) -> int | None:
    """The key's number, from 1. Digests of one length are compared, all of them, so timing reveals nothing."""
    scheme, _, token = authorization.partition(" ")
    given = _digest(token.strip())
    matches = [hmac.compare_digest(given, key) for key in keys]
    return matches.index(True) + 1 if scheme.lower() == "bearer" and any(matches) else None


def _which_x_api_key(keys: list[bytes]) -> int | None:
    """Anthropic's header. An upload cannot use it, because its size limit is chosen from `Authorization` alone."""
    given = request.headers.get("X-Api-Key")
    return _which_key(keys, f"Bearer {given}") if given and request.path != UPLOAD_PATH else None


def _challenge(login: Login) -> Response | None:
    """Makes the browser ask for the login, unless the request has it."""
    given = request.authorization
    text = f"{given.username}:{given.password}" if given and given.type == "basic" else ""
    if hmac.compare_digest(_digest(text), _digest(f"{login.username}:{login.password}")):
        return None
    response = error_reply(Unauthorized("this port needs the username and password that the server was started with"))
    response.headers["WWW-Authenticate"] = 'Basic realm="nemo-inference", charset="UTF-8"'
    return response


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()
