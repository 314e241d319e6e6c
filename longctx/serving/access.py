"""Who may use the server: keys, web pages and host names. Nothing here depends on the web framework."""

import hashlib
import ipaddress
import re
import secrets
from collections.abc import Mapping
from typing import Self

from pydantic import Field, field_validator, model_validator

from longctx.config.settings import Settings
from longctx.errors import ConfigError
from longctx.serving.api_error import ApiError

_ANY, _LOCAL = "*", "localhost"
_HOST = r"(?:\[([0-9a-f:.]+)\]|([\w.-]+?)\.?)(?::\d+)?"


class Access(Settings):
    api_keys: tuple[str, ...] = Field(default=(), repr=False)
    no_api_key: bool = False  # the user means to serve other machines without one
    origins: tuple[str, ...] = ()
    hosts: tuple[str, ...] = ()

    @field_validator("api_keys")
    @classmethod
    def _keys_are_not_empty(cls, keys: tuple[str, ...]) -> tuple[str, ...]:
        if not all(keys := tuple(key.strip() for key in keys)):
            raise ValueError("The API key is empty, which would guard nothing. Give one, or drop --api-key.")
        return keys

    @field_validator("origins")
    @classmethod
    def _origins_as_browsers_send_them(cls, origins: tuple[str, ...]) -> tuple[str, ...]:
        origins = tuple(re.sub(r"^(http:.*):80$|^(https:.*):443$", r"\1\2", x.lower().rstrip("/")) for x in origins)
        for origin in origins:
            if origin != _ANY and not re.fullmatch(rf"[a-z][a-z0-9+.-]*://{_HOST}", origin):
                raise ValueError(f"--allow-origin {origin} is not an origin. Write it as http://localhost:3000, or *.")
        return origins

    @field_validator("hosts")
    @classmethod
    def _hosts_are_names(cls, hosts: tuple[str, ...]) -> tuple[str, ...]:
        for host in hosts:
            if host != _ANY and not _name_in(host):
                raise ValueError(f"--allow-host {host} is not a host's name. Write it as llm.example, or *.")
        return tuple(_name_in(host) or _ANY for host in hosts)

    @model_validator(mode="after")
    def _keys_or_none(self) -> Self:
        if self.api_keys and self.no_api_key:
            raise ValueError("--no-api-key is at odds with --api-key and LONGCTX_API_KEY. Drop it, or the key.")
        return self

    def check_address(self, address: str) -> None:
        """Refuse to serve other machines without a key, unless that is meant."""
        if not (self.api_keys or self.no_api_key or ipaddress.ip_address(address).is_loopback):
            raise ConfigError(
                f"Anyone who can reach {address} could use the model, and test guesses at others' prompts. "
                "Set --api-key or LONGCTX_API_KEY, or pass --no-api-key if you mean that."
            )

    def client(self, path: str, headers: Mapping[str, str]) -> str:
        """Refuse a request, or return what tells its client's cache from the others'. Without keys, that is empty.

        A web page does not know a key, so only a server that has none needs to tell pages from programs.
        """
        if not self.api_keys:
            self._check_origin(headers.get("origin"))
            self._check_host(headers.get("host"))
            return ""
        if path == "/health":
            return ""
        scheme, _, key = headers.get("authorization", "").partition(" ")
        # Anthropic's client uses the second, and may send both.
        for given in (key if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
            raw = given.strip().encode("latin-1")
            matches = [secrets.compare_digest(raw, each.encode(errors="surrogateescape")) for each in self.api_keys]
            if any(matches):
                return hashlib.sha256(raw).hexdigest()
        message = "Send the server's API key, as `Authorization: Bearer KEY` or `x-api-key: KEY`."
        raise ApiError(401, "invalid_api_key", message)

    def _check_origin(self, origin: str | None) -> None:
        if origin is not None and not {origin, _ANY} & set(self.origins):
            message = f"Pages of {origin} may not use this server. To let them, start it with --allow-origin."
            raise ApiError(403, "origin_not_allowed", message)

    def _check_host(self, host: str | None) -> None:
        """A page can point its own name at this machine, and then counts as local. It cannot do so with an address."""
        if host is None or {name := _name_in(host), _ANY} & {_LOCAL, *self.hosts}:
            return
        try:
            ipaddress.ip_address(name)
        except ValueError:
            message = f"This server does not answer to {host}. Use its address, or start it with --allow-host."
            raise ApiError(403, "host_not_allowed", message) from None


def _name_in(host: str) -> str:
    """Without the port. Empty if it is malformed."""
    return (found[1] or found[2]) if (found := re.fullmatch(_HOST, host.lower())) else ""
