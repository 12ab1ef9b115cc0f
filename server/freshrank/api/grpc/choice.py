"""Which of the two gRPC transports serves. It imports neither until it is asked, so the command line can use it."""

from importlib import import_module

from session_group.errors import SettingsError

_HOW_TO_BUILD = "install Rust 1.85 or later and a C compiler, then install Freshrank again"


def choose_transport(setting: str = "auto", mutual_tls: bool = False) -> str:
    """`native` or `grpcio`, for a value of --grpc-transport.

    The native transport refuses some client certificates that grpcio accepts, and the server cannot know beforehand
    which its callers have. So under mutual TLS it serves only when it is asked for.
    """
    if setting == "grpcio" or (setting == "auto" and mutual_tls):
        return "grpcio"
    problem = _why_not_native()
    if problem and setting == "native":
        raise SettingsError(f"--grpc-transport is native, but that transport {problem}; {_HOW_TO_BUILD}")
    return "grpcio" if problem else "native"


def describe_transport(setting: str = "auto", mutual_tls: bool = False) -> str:
    """One line that says which transport serves, and how to get the other."""
    if choose_transport(setting, mutual_tls) == "native":
        return "gRPC transport: native (--grpc-transport grpcio chooses the other)"
    if problem := _why_not_native():
        return f"gRPC transport: grpcio (the faster native one {problem}; {_HOW_TO_BUILD})"
    needs = ", which needs client certificates of X.509 version 3 that are not authorities" * mutual_tls
    return f"gRPC transport: grpcio (--grpc-transport native chooses the faster one{needs})"


def _why_not_native() -> str | None:
    try:
        import_module("freshrank.api.grpc._native")
    except ModuleNotFoundError:
        return "was not built"
    except ImportError as error:
        return f"cannot be loaded: {error}"
    return None
