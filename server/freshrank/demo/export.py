"""Writes the ranker as an ordinary ONNX graph, which takes row numbers and knows nothing of Freshrank."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from freshrank.demo.catalogue import COUNTERS, Catalogue
from freshrank.demo.ranker import Ranker


def to_onnx(ranker: Ranker, catalogue: Catalogue | None = None) -> onnx.ModelProto:
    """With a catalogue, a movie's counters are inputs, and stand in for its bias."""
    fields = (ranker.user, ranker.movie)
    tables = {f"{field.name}.{kind}": table for field in fields for kind, table in field.tables.items()}
    node, counters = helper.make_node, COUNTERS if catalogue else ()
    movie_term = [node("Gather", ["movie.bias", "movie_id"], ["movie_term"])]
    if catalogue:
        del tables["movie.bias"]
        tables |= {
            "one": np.ones(1),
            "counts.weight": catalogue.weights[:2, None],
            "counts.bias": catalogue.weights[2:],
        }
        movie_term = [
            node("Concat", counters, ["counts"], axis=1),
            node("Add", ["counts", "one"], ["counts_from_one"]),
            node("Log", ["counts_from_one"], ["log_counts"]),
            node("Gemm", ["log_counts", "counts.weight", "counts.bias"], ["movie_term"]),
        ]
    weights = [numpy_helper.from_array(v.astype(np.float32), name) for name, v in (tables | ranker.dense).items()]
    nodes = [
        node("Gather", ["user.embedding", "user_id"], ["user"]),
        node("Gather", ["movie.embedding", "movie_id"], ["movie"]),
        node("Gather", ["user.bias", "user_id"], ["user_term"]),
        *movie_term,
        node("Mul", ["user", "movie"], ["product"]),
        node("ReduceSum", ["product", "last_axis"], ["pair_term"]),
        node("Concat", ["user", "movie"], ["features"], axis=1),
        node("Gemm", ["features", "hidden.weight", "hidden.bias"], ["linear"]),
        node("Relu", ["linear"], ["hidden"]),
        node("Gemm", ["hidden", "output.weight", "output.bias"], ["deep_term"]),
        node("Add", ["user_term", "movie_term"], ["first_order"]),
        node("Add", ["first_order", "pair_term"], ["factorised"]),
        node("Add", ["factorised", "deep_term"], ["logit"]),
        node("Sigmoid", ["logit"], ["score"]),
    ]
    graph = helper.make_graph(
        nodes,
        "deepfm",
        [helper.make_tensor_value_info(f"{field.name}_id", TensorProto.INT64, ["rows"]) for field in fields]
        + [helper.make_tensor_value_info(name, TensorProto.FLOAT, ["rows", 1]) for name in counters],
        [helper.make_tensor_value_info("score", TensorProto.FLOAT, ["rows", 1])],
        [*weights, numpy_helper.from_array(np.array([1], np.int64), "last_axis")],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
