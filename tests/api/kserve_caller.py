"""Calls a server with KServe's clients, in their own venv: `kserve_caller.py SITE HTTP GRPC MODULE...`.

SITE is where Freshrank is installed, and the modules are imported first, in order.
"""

import asyncio
import importlib
import json
import site
import sys


async def call(http, grpc):
    import numpy as np
    from kserve import InferenceGRPCClient, InferenceRESTClient, InferInput, InferRequest, RESTConfig

    from freshrank_client import Client

    def request(binary):
        given = InferInput("item_id", [2], "INT64")
        given.set_data_from_numpy(np.array([3, 4]), binary_data=binary)
        return InferRequest("ranker", [given], request_id="k")

    rest, url = InferenceRESTClient(RESTConfig(protocol="v2")), f"http://{http}"
    async with InferenceGRPCClient(grpc, channel_args=[("grpc.enable_http_proxy", 0)]) as rpc:
        probes = [rest.is_server_live(url), rest.is_server_ready(url), rest.is_model_ready(url, "ranker")]
        probes += [rpc.is_server_live(), rpc.is_server_ready(), rpc.is_model_ready("ranker")]
        replies = [await rest.infer(url, request(binary), "ranker") for binary in (False, True)]
        replies += [await rpc.infer(request(binary)) for binary in (False, True)]
        scores = [reply.outputs[0].as_numpy().tolist() for reply in replies]
        with Client(grpc) as own:
            scores.append(own.predict("ranker", {"item_id": [3, 4]})["score"].tolist())
        first = InferenceRESTClient()  # its default protocol is v1
        probes.append(first.is_model_ready(url, "ranker"))
        scores.append((await first.infer(url, {"instances": [3, 4]}, "ranker"))["predictions"])
        scores.append((await first.infer(url, {"inputs": {"item_id": [3, 4]}}, "ranker"))["outputs"])
        return {"probes": await asyncio.gather(*probes), "scores": scores, "ids": [reply.id for reply in replies]}


if __name__ == "__main__":
    site.addsitedir(sys.argv[1])
    for module in sys.argv[4:]:
        importlib.import_module(module)
    print(json.dumps(asyncio.run(call(*sys.argv[2:4]))))
