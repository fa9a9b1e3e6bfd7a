"""Who may call the server, and how much and how long they may ask for. No torch."""

import os
import re
from dataclasses import dataclass, field

from pydantic import TypeAdapter, ValidationError

from nemo_inference.environment import variable
from nemo_inference.errors import StartupError

_LISTS = "api_key", "allow_origin"
_LONGEST = 30 * 86_400
_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://(\[[0-9a-f:.]+\]|[\w.-]+)(:\d+)?/?", re.IGNORECASE | re.ASCII)


@dataclass(frozen=True)
class Policy:
    """Each field has the name of its option."""

    api_key: tuple[str, ...] = field(default=(), repr=False)
    allow_origin: tuple[str, ...] = ()
    max_per_client: int | None = None
    request_timeout: float | None = None
    shutdown_grace: float = 20  # with the last step and the last replies, within the 30 s that launchers allow
    admin_key: str | None = field(default=None, repr=False)
    public_metrics: bool = False

    def __post_init__(self) -> None:
        for key in self.api_key:
            check_key(key)
        if self.admin_key is not None:
            check_key(self.admin_key, "--admin-key")
            if self.admin_key in self.api_key:
                raise StartupError("--admin-key must differ from every --api-key")
        for origin in self.allow_origin:
            if not _ORIGIN.fullmatch(origin):
                raise StartupError(f"--allow-origin {origin} must be * or an origin, such as https://example.com:8443")
        if self.max_per_client is not None and self.max_per_client < 1:
            raise StartupError("--max-per-client must be at least 1")
        if self.request_timeout is not None and not 0 < self.request_timeout <= _LONGEST:
            raise StartupError(f"--request-timeout must be above 0, and at most {_LONGEST} seconds")
        if not 0 <= self.shutdown_grace <= _LONGEST:
            raise StartupError(f"--shutdown-grace must be from 0 to {_LONGEST} seconds")

    def for_serving(self) -> "Policy":
        """Returns this policy, but refuses an API key variable that is set and empty."""
        if not self.api_key and not os.environ.get(variable("api_key"), "unset").strip():
            raise StartupError(f"{variable('api_key')} is empty; unset it to serve without a key")
        return self

    @classmethod
    def from_environment(cls) -> "Policy":
        """For NeMo's script and server class, which have no such options."""
        texts = {name: os.environ.get(variable(name)) for name in cls.__annotations__}
        values = {name: text.split() if name in _LISTS else text for name, text in texts.items() if text}
        try:
            return TypeAdapter(cls).validate_python(values).for_serving()
        except ValidationError as error:
            problem = error.errors()[0]
            raise StartupError(f"{variable(str(problem['loc'][0]))}: {problem['msg']}") from None


def check_key(key: str, option: str = "--api-key") -> None:
    if not re.fullmatch("[!-~]+", key):
        raise StartupError(f"{option} must be printable ASCII, with no spaces, and not empty")
