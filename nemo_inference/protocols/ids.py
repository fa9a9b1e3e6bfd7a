"""The ids that HTTP requests and the lines of jobs must make alike."""

import secrets


def new_request_id() -> str:
    return secrets.token_hex(8)


def tenant_of(key: int | None) -> str:
    """From an API key's number. Only one tenant's requests share cached prefixes and images."""
    return str(key or "")
