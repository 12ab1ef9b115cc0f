"""Asks the server in this container whether it is live or ready. Unlike a kubelet, it can show a certificate.

It runs every few seconds, so it imports only the standard library.
"""

import argparse
import http.client
import os
import ssl
import sys

_TIMEOUT_S = 4
_SHOWN_BYTES = 1024
_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def _connect(port: int, cert: str | None, key: str | None) -> http.client.HTTPConnection:
    host = os.environ.get("FRESHRANK_HOST", "127.0.0.1").strip("[]")
    host = _LOOPBACK.get(host, host)
    if not os.environ.get("FRESHRANK_TLS_CERT"):
        return http.client.HTTPConnection(host, port, timeout=_TIMEOUT_S)
    # The server's certificate names its Service, not this address, and a probe sends nothing secret.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    if cert:
        context.load_cert_chain(cert, key)
    return http.client.HTTPSConnection(host, port, timeout=_TIMEOUT_S, context=context)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("state", choices=("live", "ready"))
    parser.add_argument("--port", type=int, default=os.environ.get("FRESHRANK_ADMIN_PORT", "8002"))
    parser.add_argument("--cert", help="a PEM client certificate, for mutual TLS")
    parser.add_argument("--key", help="its PEM private key")
    flags = parser.parse_args()
    try:
        connection = _connect(flags.port, flags.cert, flags.key)
        connection.request("GET", f"/v2/health/{flags.state}")
        reply = connection.getresponse()
        print(reply.read(_SHOWN_BYTES).decode(errors="replace"))
    except (OSError, http.client.HTTPException) as error:
        print(f"cannot ask port {flags.port}: {error}")
        return 1
    return 0 if reply.status == 200 else 1


if __name__ == "__main__":
    sys.exit(main())
