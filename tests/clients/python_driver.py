"""The Python client's driver: `python_driver.py blocking` or `python_driver.py asyncio`. See `drivers`."""

import asyncio
import dataclasses
import json
import socket
import sys
from pathlib import Path

from text_tensors import from_text, to_text

import freshrank_client as sdk

KINDS = {
    sdk.InvalidRequestError: "invalid",
    sdk.NotFoundError: "not_found",
    sdk.TooLargeError: "too_large",
    sdk.AuthenticationError: "unauthenticated",
    sdk.UnavailableError: "unavailable",
    sdk.DeadlineExceededError: "deadline",
    sdk.ServerError: "server",
}
SYSTEM_LOOKUP = socket.getaddrinfo


def read_hosts(path):
    def look_up(name, port, **options):
        hosts = json.loads(Path(path).read_text())[name]
        return [found for host in hosts for found in SYSTEM_LOOKUP(host, port, **options)]

    return look_up


def show(result):
    origin = {"version": result.version, "served_by": result.served_by or "", "request_id": result.request_id}
    return origin | {"outputs": dict(result), "feature_versions": dict(result.feature_versions)}


class Driver:
    def __init__(self, blocking):
        self.blocking, self.client = blocking, None

    async def answer(self, op, **command):
        try:
            return await getattr(self, op)(**command)
        except sdk.ClientError as error:
            return {"error": KINDS.get(type(error), "other"), "text": str(error)}

    def call(self, name, **arguments):
        method = getattr(self.client, name)
        return asyncio.to_thread(method, **arguments) if self.blocking else method(**arguments)

    async def connect(self, targets, max_attempts=None, ca=None, cert=None, key=None, hosts_file=None, **options):
        socket.getaddrinfo = read_hosts(hosts_file) if hosts_file else SYSTEM_LOOKUP
        if self.client:
            await self.call("close")
        if max_attempts:
            options["retries"] = max_attempts - 1
        kind = sdk.Client if self.blocking else sdk.AsyncClient
        self.client = kind(targets, tls=sdk.Tls(ca, cert, key) if ca else False, **options)
        return {}

    async def together(self, calls):
        return {"answers": await asyncio.gather(*(self.answer(**call) for call in calls))}

    async def predict(self, **command):
        result = await self.call("predict", **command)
        return show(result)

    async def rank(self, **command):
        result = await self.call("rank", **command)
        return show(result) | {"positions": result.positions.tolist()}

    async def recommend(self, set, where, exclude, **command):
        result = await self.call("recommend", key=set, where=json.loads(where), exclude=exclude["keys"], **command)
        return show(result) | {"found": {"keys": result.item_keys}}

    async def metadata(self, **command):
        return dataclasses.asdict(await self.call("metadata", **command))

    async def ready(self, **command):
        return {"ready": await self.call("is_ready", **command)}

    async def wait(self, **command):
        return {"version": await self.call("wait_for_version", **command)}


async def main(form):
    driver = Driver(blocking=form == "blocking")
    while line := await asyncio.to_thread(sys.stdin.buffer.readline):
        command = json.loads(line, object_hook=lambda value: from_text(value) if "data" in value else value)
        print(json.dumps(await driver.answer(**command), default=to_text), flush=True)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
