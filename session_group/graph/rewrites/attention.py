"""Splits the first layer of target attention, as in DIN, where a candidate `q` meets each of a user's items `k`.

`[q, k, q - k, q * k]·W = q·(W1 + W3) + k·(W2 - W3) + (q * k)·W4`. The second term is the user's alone, and the
first is computed before `q` is repeated along the history.
"""

from collections.abc import Iterator, Set

from onnx import NodeProto

from session_group.derived_weights import Combine, Step, Transpose
from session_group.graph.editor import Editor
from session_group.graph.facts import Facts
from session_group.graph.graph import Graph, attribute, operator
from session_group.graph.rewrites.split import is_linear_layer, is_plain

_Terms = dict[str, list[tuple[int, int, int]]]  # for each value, the signed spans of the weight that multiply it


def split_attention(graph: Graph, facts: Facts, user_values: Set[str]) -> tuple[Graph, int]:
    editor, count = Editor(graph, "attention"), 0
    for node in graph.nodes:
        concat = _concat_before(graph, facts, node)
        user, once, rest = _sorted_terms(graph, facts, user_values, concat) if concat else ({}, {}, {})
        if not (user and rest):
            editor.keep(node)
            continue
        weight, axis = graph.origin(node.input[1]), attribute(node, "transB", 0)
        dtype, shape = graph.weights[weight]
        outputs, products = shape[1 - axis], []
        for terms in filter(None, (user, once, rest)):
            steps: list[Step] = [*[Transpose()] * axis, Combine(0, tuple(map(tuple, terms.values())))]
            matrix = editor.derive(weight, dtype, (sum(facts[name].shape[2] for name in terms), outputs), *steps)
            products.append(editor.add("MatMul", editor.join(list(terms), 2) if len(terms) > 1 else min(terms), matrix))
        if once:  # ONNX Runtime copies a row along an axis far faster than it broadcasts one in a sum
            products[1] = editor.add("Expand", products[1], editor.add("Shape", products[2]))
        total = products[0]
        for addend in (*filter(None, node.input[2:]), *products[1:]):
            total = editor.add("Add", total, addend)
        if len(facts[node.input[0]].shape) == 2:
            editor.add("Reshape", total, editor.constant([-1, outputs]), output=node.output[0])
        else:
            editor.add("Identity", total, output=node.output[0])
        count += 1
    return editor.finish(), count


def _concat_before(graph: Graph, facts: Facts, node: NodeProto) -> NodeProto | None:
    """The Concat of [rows, length, features] that a layer takes, perhaps with the first two axes merged."""
    if not (is_linear_layer(graph, node) and is_plain(node) and node.input[0] in facts):
        return None
    if any(len(graph.weights[bias].shape) != 1 if bias in graph.weights else bias for bias in node.input[2:]):
        return None
    data, maker = facts[node.input[0]], graph.producers.get(node.input[0])
    if maker and operator(maker) in ("Reshape", "Flatten") and len(data.shape) == 2:
        maker = graph.producers.get(maker.input[0])
    if not maker or operator(maker) != "Concat" or not all(name in facts for name in (*maker.input, *maker.output)):
        return None
    joined = facts[maker.output[0]]
    fits = joined.side and len(joined.sizes) == 3 and joined.sizes[2] == data.sizes[-1]
    # The terms are later added, which would broadcast lengths that the Concat refuses.
    parts = (facts[name].sizes for name in maker.input)
    fits = fits and all(sizes[:2] == joined.sizes[:2] and isinstance(sizes[2], int) for sizes in parts)
    return maker if fits and attribute(maker, "axis") % 3 == 2 else None


def _sorted_terms(
    graph: Graph, facts: Facts, user_values: Set[str], concat: NodeProto
) -> tuple[_Terms, _Terms, _Terms]:
    """The user's terms, those that are the same along the history, and the rest."""
    user: _Terms = {}
    once: _Terms = {}
    rest: _Terms = {}
    start = 0
    for part in concat.input:
        stop = start + facts[part].shape[2]
        for sign, name in _signed(graph, facts, part, set(concat.input)):
            maker = graph.producers.get(name)
            small = facts.get(maker.input[0]) if maker and operator(maker) in ("Expand", "Tile") else None
            if name in user_values:
                user.setdefault(name, []).append((sign, start, stop))
            elif maker and small and small.sizes == (facts[name].sizes[0], 1, stop - start):
                once.setdefault(maker.input[0], []).append((sign, start, stop))
            else:
                rest.setdefault(name, []).append((sign, start, stop))
        start = stop
    return user, once, rest


def _signed(graph: Graph, facts: Facts, name: str, parts: Set[str]) -> Iterator[tuple[int, str]]:
    """A sum or difference of two other parts is those parts."""
    maker = graph.producers.get(name)
    linear = maker and operator(maker) in ("Add", "Sub") and parts >= set(maker.input)
    if maker and linear and all(facts[term].sizes == facts[name].sizes for term in maker.input):
        yield from ((1, maker.input[0]), (1 if operator(maker) == "Add" else -1, maker.input[1]))
    else:
        yield 1, name
