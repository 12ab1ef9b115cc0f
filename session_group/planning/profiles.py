"""Finds the shapes that TensorRT's engines must cover, by running the dense graph at three sizes."""

from dataclasses import replace

import numpy as np
from onnx import ValueInfoProto, helper

from session_group.accuracy.judged_rows import block_views
from session_group.graph.graph import Graph
from session_group.graph.rewrites import engine
from session_group.graph.rewrites.ids_outside import id_values
from session_group.graph.rewrites.lift import Lifted
from session_group.plan import OWNER, USER_PREFIX, Engine, Span, engine_name
from session_group.planning.evaluate import Evaluator
from session_group.planning.original import OriginalModel
from session_group.planning.samples import Arrays, Batch
from session_group.tensors import Shape

_USUAL_ROWS, _USUAL_USERS = 256, 16  # what TensorRT tunes for
_SHAPE = "freshrank/shape/"


def plan_engine(model: OriginalModel, pieces: Lifted, served: Graph, shared: tuple[str, ...], max_rows: int) -> Engine:
    """Only the numbers of rows and users vary. Other lengths are those of the first warm-up request or sample."""
    graph, least = engine.simplified(served), model.probed.min_rows
    runnable, most = engine.without_bf16(graph), max(max_rows, least)
    sample = _dense_inputs(model, pieces, shared)
    if model.probed.unbatched or any(block.side is None for block in pieces.blocks):
        points = [sample] * 3
    else:
        users = {view for block in pieces.blocks if block.side == "users" for view in block.views}
        usual_users = min(max(1, most - 1), _USUAL_USERS)  # fewer than the rows, or the two would pass for one axis
        sizes = (least, 1), (min(most, _USUAL_ROWS), usual_users), (most, most)
        points = [_resized(sample, users, *size) for size in sizes]

    every_value = replace(runnable, outputs={name: ValueInfoProto(name=name) for name in graph.producers})
    first = Evaluator(every_value, model.weights, optimise=False).values(points[0])
    unbounded = engine.unbounded_values(graph, first)
    steering = {
        n for n in engine.steering_values(graph) - unbounded if first[n].dtype.kind == "i" and first[n].ndim < 2
    }
    bounded = [name for name in first if name not in unbounded]
    # Shapes are asked for in place of values, which at the largest size could fill the memory.
    measuring = replace(
        runnable,
        nodes=(*runnable.nodes, *(helper.make_node("Shape", [name], [_SHAPE + name]) for name in bounded)),
        outputs={name: ValueInfoProto(name=name) for name in (*(_SHAPE + name for name in bounded), *sorted(steering))},
    )
    runs = list(map(Evaluator(measuring, model.weights, optimise=False).run, points))
    shapes: dict[str, list[Shape]] = {name: [tuple(run[_SHAPE + name].tolist()) for run in runs] for name in bounded}
    unbounded.update(name for name, seen in shapes.items() if len(set(map(len, seen))) > 1)
    shapes = {name: seen for name, seen in shapes.items() if name not in unbounded}

    # For a shape tensor, the provider reads a profile as the tensor's values.
    varying = {name: seen for name, seen in shapes.items() if len(set(seen)) > 1 and name not in graph.inputs}
    varying |= {n: [tuple(run[n].ravel().tolist()) for run in runs] for n in sorted(steering) if first[n].size}
    ids = id_values(graph, lambda name: name in first and first[name].dtype.kind in "iu")
    types = {name: helper.np_dtype_to_tensor_dtype(value.dtype) for name, value in first.items()}
    return Engine(
        model=engine.engine_model(graph, shapes, types),
        inputs={name: _span(shapes[name]) for name in graph.inputs},
        inner={engine_name(name): _span(seen) for name, seen in varying.items() if _fits_the_parser(seen)},
        excluded=engine.excluded_operators(graph, ids, unbounded),
    )


def _dense_inputs(model: OriginalModel, pieces: Lifted, shared: tuple[str, ...]) -> Arrays:
    """Of a sample that is checked against the CPU before the model serves."""
    cut = 0 if model.probed.unbatched else 1

    def is_like_the_example(batch: Batch) -> bool:
        return all(a.shape[cut:] == model.examples[0][name].shape[cut:] for name, a in batch.arrays.items())

    checks = model.probed.checks
    feeds = next(filter(is_like_the_example, checks if model.examples else ()), checks[0]).feeds(shared)
    values = feeds | (Evaluator(pieces.index, model.weights).run(feeds) if pieces.index else {})
    values |= block_views(pieces.blocks, values, lambda table, ids: model.weights.original(table)[ids])
    return {name: values[name] for name in pieces.dense.inputs}


def _resized(sample: Arrays, user_views: set[str], rows: int, users: int) -> Arrays:
    counts = {name: users if name in user_views or name.startswith(USER_PREFIX) else rows for name in sample}
    arrays = {name: array[np.arange(counts[name]) % len(array)] for name, array in sample.items()}
    return arrays | ({OWNER: np.arange(rows) % users} if OWNER in arrays else {})


def _span(seen: list[Shape]) -> Span:
    axes = list(zip(*seen, strict=True))
    return Span(tuple(map(min, axes)), seen[1], tuple(map(max, axes)))


def _fits_the_parser(seen: list[Shape]) -> bool:
    """It reads 32-bit numbers. Larger ones are ends of slices, which are constants."""
    return len(set(map(len, seen))) == 1 and all(abs(size) < 2**31 for shape in seen for size in shape)
