"""Who may ask. A run can recite its documents, so whoever reaches the server can read them."""

import dataclasses
import hmac
import ipaddress
import re
import urllib.parse

from starlette.requests import Request

from ring_jax.errors import require
from ring_jax.server.limits import Refusal

KEY_VARIABLE = "RING_API_KEY"
_OF_A_PROXY = re.compile(
    "forwarded|^via$|(?:real|client|connecting|original)-ip$|^cf-|^tailscale-|^x-(?:envoy|original)-"
)


def _is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def _is_forwarded(request: Request) -> bool:
    """A bare `proxy_pass` in nginx before 1.29.7 adds no header, but speaks HTTP/1.0, as no client of ours does."""
    return request.scope["http_version"] == "1.0" or any(map(_OF_A_PROXY.search, request.headers))


@dataclasses.dataclass(frozen=True)
class Access:
    key: str | None = dataclasses.field(default=None, repr=False)
    anyone: bool = False

    def require_safe_on(self, host: str) -> None:
        require(
            self.key or self.anyone or _is_loopback(host),
            f"On {host or 'every address'}, others could reach the server, and make it recite the documents. "
            f"Set {KEY_VARIABLE} to a key that they must send, or give --allow-anyone.",
        )

    def check(self, request: Request) -> None:
        if self.key:
            scheme, _, sent = request.headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(sent.strip().encode("latin-1"), self.key.encode()):
                raise Refusal(401, "Send the server's key, as `Authorization: Bearer KEY`.", "invalid_api_key")
        elif not self.anyone:
            # A web page from elsewhere can have a browser call 127.0.0.1, under that name or under one of its own.
            host = request.headers.get("host", "localhost")
            origin = request.headers.get("origin", f"//{host}")
            try:
                is_local = _is_loopback(urllib.parse.urlsplit(f"//{host}").hostname) and origin.endswith(f"//{host}")
            except ValueError:
                is_local = False
            if not is_local or _is_forwarded(request):
                advice = f"Behind a proxy, set {KEY_VARIABLE} or give --allow-anyone."
                raise Refusal(403, f"With no key, only requests to and from localhost are served. {advice}")
