"""Calls a server as a DeepRec user does. It runs in the venv of eas-prediction: `eas_caller.py ADDRESS TOKEN`."""

import json
import sys

from eas_prediction import PredictClient, PredictException, TFRequest


def call(address, token, item_ids, **options):
    client = PredictClient(address, "ranker", **options)
    client.set_token(token)
    client.set_timeout(60_000)
    client.init()
    request = TFRequest("serving_default")
    request.add_feed("item_id:0", [len(item_ids)], TFRequest.DT_INT64, item_ids)
    request.add_fetch("score:0")
    try:
        response = client.predict(request)
    except PredictException as error:
        return {"status": error.code}
    return {"shape": response.get_tensor_shape("score:0"), "values": list(response.get_values("score:0"))}


if __name__ == "__main__":
    address, token = sys.argv[1:]
    results = {
        "signed": call(address, token, [3, 99]),
        "bare token": call(address, token, [3, 99], custom_url=f"{address}/api/predict/ranker"),
        "wrong token": call(address, token + "x", [3]),
        "no token": call(address, "", [3]),
        "unknown id": call(address, token, [5000]),
    }
    print(json.dumps(results))
