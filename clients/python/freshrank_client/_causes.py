"""Plain words for the failures that gRPC itself reports, when no server has answered."""

import re

# gRPC's wording differs between its versions. A text that is not known here is shown as it is.
_NOT_CONNECTED = re.compile(r"connections to all backends failing|failed to connect to all addresses", re.IGNORECASE)
_NOT_RESOLVED = re.compile(r"errors resolving|DNS resolution failed")
_LATE = re.compile(r"(Stream removed \()?Deadline Exceeded\)?")
_CAUSES = {
    "Connection refused|No such file": "nothing is listening there; start the server, or check the address",
    r"http1\.x server": "it speaks HTTP/1.1; give the gRPC port, which is 8001 by default",
    "missing selected ALPN": "it does not speak gRPC; give the gRPC port, which is 8001 by default",
    "WRONG_VERSION_NUMBER": "it does not use TLS; turn TLS off, or give the server a certificate",
    "certificate has expired": "its certificate has expired; renew it",
    "CERTIFICATE_VERIFY_FAILED": "its certificate is not trusted; give the authority that signed it",
    "Hostname Verification|not in peer certificate": "its certificate is for another name; use a name that it holds",
    "timed out|Timeout occurred": "it does not answer; check the address, and any firewall on the way",
    "Socket closed|Connection reset": "it hung up; it may be stopping, or want TLS or a client certificate",
}


def plain_cause(text: str, address: str) -> str:
    """A server's own text is left alone."""
    if _LATE.fullmatch(text):
        return f"{address} did not answer before the deadline"
    if _NOT_RESOLVED.match(text):
        return f"cannot connect to {address}: its name could not be looked up; check the spelling"
    if not _NOT_CONNECTED.match(text):
        return text
    if "Connection refused" in text and address not in text:
        # gRPC reports only the last of a name's addresses, and an earlier one may have failed in another way.
        return f"cannot connect to {address}: check that the server is running there, and that both ends agree on TLS"
    cause = next((words for sign, words in _CAUSES.items() if re.search(sign, text)), None)
    return f"cannot connect to {address}: {cause or text.rpartition('last error: ')[2]}"
