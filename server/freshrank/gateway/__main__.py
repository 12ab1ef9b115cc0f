"""A gateway process. Its last arguments are the descriptors of its link, its HTTP listener and its request memory.

It never imports the processor, whose runtimes would cost every gateway seconds and memory.
"""

import asyncio
import os
import signal
import socket
import sys

import uvloop

from freshrank.api.front_end import serve_front_end
from freshrank.api.options import FrontEndSettings
from freshrank.gateway import frames
from freshrank.gateway.remote import RemoteService
from freshrank.gateway.request_memory import RequestMemory
from freshrank.runtime.child import link_to_parent
from freshrank.runtime.interpreter import tune_for_serving
from freshrank.runtime.logs import configure_logging
from session_group.errors import FreshrankError

# Time to tell the callers in flight that the processor has gone.
_LAST_WORDS_S = 0.2


async def _serve(
    link: socket.socket, listener: socket.socket, memory: RequestMemory, settings: FrontEndSettings
) -> None:
    service = RemoteService(memory)
    await asyncio.get_running_loop().create_unix_connection(lambda: service.link, sock=link)
    watching = asyncio.create_task(_exit_with_processor(service))
    async with serve_front_end(service, settings, listener):
        tune_for_serving()
        service.link.send(frames.Listening())
        await service.stop_asked.wait()
    watching.cancel()


async def _exit_with_processor(service: RemoteService) -> None:
    await service.until_closed()
    await asyncio.sleep(_LAST_WORDS_S)
    os._exit(1)  # at once, whatever callers do: the next server needs the ports


def main() -> None:
    # A service manager may signal every process at once. The processor says when to stop, after its drain delay.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    link, listener = (socket.socket(fileno=int(descriptor)) for descriptor in sys.argv[2:4])
    memory = RequestMemory(int(sys.argv[4]))
    with link_to_parent() as parent:
        settings: FrontEndSettings = parent.recv()
    configure_logging(settings.log_format, settings.log_level)
    try:
        uvloop.run(_serve(link, listener, memory, settings))
    except FreshrankError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
