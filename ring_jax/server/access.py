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
    origins: tuple[str, ...] = ()
    """The web sites whose pages may call it from a browser."""

    def __post_init__(self) -> None:
        for origin in self.origins:
            require(
                re.fullmatch(r"[a-z][a-z0-9+.-]*://[^/\s*]+", origin) or (origin == "*" and (self.key or self.anyone)),
                f"--allow-origin takes a site with no path, such as https://chat.example, and not {origin}. "
                "* needs a key or --allow-anyone.",
            )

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
                is_known = origin.endswith(f"//{host}") or origin in self.origins
                is_local = _is_loopback(urllib.parse.urlsplit(f"//{host}").hostname) and is_known
            except ValueError:
                is_local = False
            if not is_local or _is_forwarded(request):
                advice = f"Behind a proxy, set {KEY_VARIABLE} or give --allow-anyone. For a web site, --allow-origin."
                raise Refusal(403, f"With no key, only requests to and from localhost are served. {advice}")
