"""Who may act on the admin port. It stands in front of the whole application: every request but a read is an action."""

import ipaddress
import re

from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from freshrank.api.http import body as http_body
from freshrank.api.http.web import error_response
from freshrank.config.access import ForbiddenError, Token
from session_group.errors import FreshrankError

_HOST = re.compile(rb"(?:\[([0-9a-f:.]+)\]|([^:]+))(?::\d+)?")


class AdminGuard:
    """With a token, every action needs it. Without one, only a server on loopback acts, and not for other sites."""

    def __init__(self, app: ASGIApp, token: Token | None, listens_on: str) -> None:
        self._app, self._token = app, token
        # By where it listens, not by who calls: a proxy beside the server makes every caller look local.
        self._loopback = _is_loopback(listens_on)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] in ("GET", "HEAD"):
            await self._app(scope, receive, send)
            return
        headers = dict(scope["headers"])
        try:
            self._authorise(headers, scope["scheme"])
            body = await http_body.read_options_body(receive, headers)
        except FreshrankError as error:
            await error_response(error)(scope, receive, send)
        except ClientDisconnect:
            return
        else:
            unread = [{"type": "http.request", "body": body}]

            async def replay() -> Message:
                return unread.pop() if unread else await receive()

            await self._app(scope, replay, send)

    def _authorise(self, headers: dict[bytes, bytes], scheme: str) -> None:
        if self._token is not None:
            self._token.check(headers.get(b"authorization"))
            return
        if not self._loopback:
            raise ForbiddenError(
                "admin actions are off, since the server listens beyond loopback with no admin token; "
                "start it with --admin-token-file or FRESHRANK_ADMIN_TOKEN"
            )
        host = headers.get(b"host", b"").lower()
        own_origin, parts = scheme.encode() + b"://" + host, _HOST.fullmatch(host)
        # A site that points its own name at this machine passes for the same origin, but its name is in Host.
        if parts is None or not _is_loopback((parts[1] or parts[2]).decode("latin-1")):
            raise ForbiddenError("with no admin token, an admin action must be addressed to localhost or its address")
        elsewhere = headers.get(b"sec-fetch-site", b"none") not in (b"same-origin", b"none")
        if elsewhere or headers.get(b"origin", own_origin).lower() != own_origin:
            raise ForbiddenError("a page from another origin may not start admin actions")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
