"""Authorization: any client with the API key or, without a key, only loopback clients."""

import hashlib
import hmac
import ipaddress
import os
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.requests import Request

from vocab_ray.errors import VocabRayError
from vocab_ray.serving.http import ApiError


def is_loopback(host: str | None) -> bool:
    try:
        return ipaddress.ip_address(str(host).removeprefix("::ffff:")).is_loopback
    except ValueError:
        return host == "localhost"


def _hash_key(key: str) -> bytes:
    return hashlib.sha256(key.strip().encode(errors="surrogateescape")).digest()


@dataclass(frozen=True)
class AccessPolicy:
    key_digest: bytes | None  # Ray stores a deployment's arguments, so only the digest is kept

    @classmethod
    def from_host(cls, host: str, key_variable: str) -> "AccessPolicy":
        key = os.environ.get(key_variable, "").strip()
        if not key and not is_loopback(host):
            raise VocabRayError(f"Listening on {host} needs an API key; set {key_variable} to one.")
        return cls(_hash_key(key) if key else None)

    def authorize_request(self, request: Request) -> None:
        if self.key_digest:
            scheme, _, key = request.headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(_hash_key(key), self.key_digest):
                raise ApiError(
                    401, "Send the API key in the header `Authorization: Bearer KEY`.", code="invalid_api_key"
                )
            return
        # A local browser forwards any site's requests, so check Origin (CSRF) and Host (DNS rebinding) too.
        host = request.headers.get("host", "localhost")
        is_same_origin = request.headers.get("origin", f"http://{host}") == f"http://{host}"
        try:
            hostname = urlsplit(f"//{host}").hostname
        except ValueError:
            hostname = None
        if not (request.client and is_loopback(request.client.host) and is_loopback(hostname) and is_same_origin):
            raise ApiError(403, "Without an API key, this server answers only requests from its own machine.")
