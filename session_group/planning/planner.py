"""Makes a plan. Each rewrite may decline, and one that disagrees with the original on the samples is dropped."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from session_group.agreement import disagreement
from session_group.delta import nearest
from session_group.errors import FreshrankError, ModelError, SettingsError
from session_group.graph import share as sharing
from session_group.graph.export import read_export
from session_group.graph.facts import group_concats
from session_group.graph.graph import Graph
from session_group.graph.lift import Lifted, group_lookups, lift
from session_group.graph.lookups import Lookups
from session_group.graph.ports import port, with_free_outputs, with_tensor_outputs
from session_group.graph.split import split_products
from session_group.options import matches
from session_group.plan import USER_PREFIX, Brief, Derived, Packed, Plan, Port, Sample, Sharing
from session_group.planning.samples import Arrays
from session_group.planning.study import Examiner
from session_group.planning.trial import LiftedTrial, observe
from session_group.signature import Signature
from session_group.tensors import Layout, quote

_SAMPLE_BYTES = 2**24


def make_plan(path: Path, brief: Brief) -> Plan:
    return _Planner(path, brief).plan()


@dataclass(frozen=True)
class _Draft:
    pieces: Lifted
    shared: tuple[str, ...] = ()
    derived: dict[str, Derived] = field(default_factory=dict)
    sharing: Sharing = field(default_factory=Sharing)


class _Planner:
    def __init__(self, path: Path, brief: Brief) -> None:
        self._export = export = read_export(path)
        whole = Graph.of(export)
        self._fixed_sizes = Lookups(whole).fixed_sizes()
        declared = with_tensor_outputs(whole)
        self._inputs = tuple(port(value, "input") for value in declared.inputs.values())
        self._outputs = tuple(port(value, "output") for value in declared.outputs.values())
        self._graph = with_free_outputs(declared)
        self._lookups = Lookups(self._graph)
        self._keyed = {name: self._lookups.keyed_tables(name) for name in brief.keyed_inputs}
        self._weights = {name: export.array(name) for name in self._graph.weights}
        self._notes: list[str] = []

        self._examiner = Examiner(self._graph, self._inputs, self._weights)
        examples = [self._checked_example(number, packed) for number, packed in enumerate(brief.examples, 1)]
        self._shared = _shared_inputs(brief.shared_inputs, self._inputs, examples)
        self._study = self._examiner.study(self._shared, examples, batching=brief.batching, generate=brief.generate)
        self._answers = [self._examiner.original.run(batch.arrays) for batch in self._study.checks]

    def plan(self) -> Plan:
        draft = _Draft(Lifted(None, (), self._graph))
        if not self._study.probes:
            self._notes.append(f"served as it is, since {self._study.unbatched}; add a warm-up file")
            return self._finish(replace(draft, sharing=Sharing("the model is served as it is")))
        if not self._shared:
            draft = replace(draft, sharing=Sharing("no input is shared; set shared_inputs or add a warm-up file"))
        elif self._study.unbatched:
            draft = replace(draft, sharing=Sharing("the model is not batchable"))
        else:
            draft = self._best(
                replace(draft, sharing=Sharing("the rewrite was dropped")),
                ("sharing with split products", partial(self._share, split=True)),
                ("sharing", partial(self._share, split=False)),
            )
        if self._lookups.sites:
            draft = self._best(
                draft,
                ("lifting with fused lookups", partial(self._lift, fuse=not self._study.unbatched)),
                ("lifting", partial(self._lift, fuse=False)),
            )
        return self._finish(draft)

    def _checked_example(self, number: int, packed: Packed) -> Arrays:
        try:
            arrays = Signature(self._inputs, {}, batchable=False).arrays(
                Layout.from_key(packed.layout_key), packed.data
            )
            self._examiner.accept(arrays)
        except FreshrankError as error:
            raise ModelError(f"warm-up request {number} fails: {error}") from None
        return arrays

    def _best(self, draft: _Draft, *rewrites: tuple[str, Callable[[_Draft], _Draft]]) -> _Draft:
        """The first of the rewrites that agrees with the original."""
        for name, rewrite in rewrites:
            try:
                rewritten = rewrite(draft)
                trial = LiftedTrial(rewritten.pieces, self._weights)
                answers = (trial.run(batch.feeds(rewritten.shared)) for batch in self._study.checks)
                reason = next(filter(None, map(disagreement, answers, self._answers)), None)
            except Exception as error:  # no export may fail to be served because of a rewrite
                reason = str(error) or type(error).__name__
            if reason is None:
                return rewritten
            self._notes.append(f"{name} was dropped: {reason}")
        return draft

    def _share(self, draft: _Draft, *, split: bool) -> _Draft:
        graph, probes, shared = draft.pieces.dense, self._study.probes, self._shared
        rows, users = sum(probes[0].counts), len(probes[0].counts)
        facts = observe(graph, self._weights, probes)
        before = sharing.multiplies(graph, facts, user_side=False) // rows
        derived: dict[str, Derived] = {}
        if split:
            graph, derived = split_products(graph, facts, sharing.user_values(graph, facts, shared))
            self._weights.update((name, rule.compute(self._weights[rule.source])) for name, rule in derived.items())
        graph = group_concats(graph, "user", sharing.user_values(graph, facts, shared).__contains__)
        graph = sharing.share(graph, observe(graph, self._weights, probes), shared)
        facts = observe(graph, self._weights, probes, shared)
        saved = Sharing(
            split_products=len(derived) // 2,
            user_nodes=sum(node.output[0].startswith(USER_PREFIX) for node in graph.nodes),
            multiplies_before=before,
            multiplies_per_candidate=sharing.multiplies(graph, facts, user_side=False) // rows,
            multiplies_per_user=sharing.multiplies(graph, facts, user_side=True) // users,
        )
        return _Draft(Lifted(None, (), graph), shared, derived, saved)

    def _lift(self, draft: _Draft, *, fuse: bool) -> _Draft:
        graph = draft.pieces.dense
        facts = observe(graph, self._weights, self._study.probes, draft.shared)
        if fuse:
            graph = group_lookups(graph, facts)
            facts = observe(graph, self._weights, self._study.probes, draft.shared)
        return replace(draft, pieces=lift(graph, facts, fuse=fuse))

    def _finish(self, draft: _Draft) -> Plan:
        index, blocks, dense = draft.pieces.index, draft.pieces.blocks, draft.pieces.dense
        baked = set(self._graph.constants)
        if index:
            baked.update(index.weights)
            values = {name: np.array(self._weights[name]) for name in index.weights}
            index = replace(index, weights={}, constants=index.constants | values)
        tables = tuple(dict.fromkeys(lookup.table for block in blocks for lookup in block.lookups))
        views = {view for block in blocks for view in block.views}
        return Plan(
            inputs=self._inputs,
            outputs=tuple(map(self._observed_output, self._outputs)),
            unbatched=self._study.unbatched,
            min_rows=self._study.min_rows,
            shared=draft.shared,
            index_graph=index.serialised(weights_as_inputs=True) if index else None,
            index_inputs=tuple(index.inputs) if index else (),
            index_outputs=tuple(index.outputs) if index else (),
            tables=tables,
            blocks=blocks,
            dense_graph=dense.serialised(weights_as_inputs=True),
            dense_graph_supplied=dense.serialised(weights_as_inputs=False),
            dense_inputs=tuple(name for name in dense.inputs if name not in views),
            dense_weights={name: draft.derived.get(name) for name in dense.weights},
            baked=frozenset(baked),
            fixed_sizes=self._fixed_sizes,
            keyed_tables=self._keyed,
            samples=self._samples(),
            sharing=draft.sharing,
            tables_left=self._tables_left(tables, dense),
            notes=tuple(self._notes),
        )

    def _observed_output(self, declared: Port) -> Port:
        if self._study.unbatched:
            return declared
        shapes = [answer[declared.name].shape for answer in self._answers]
        known = declared.shape if declared.shape and len(declared.shape) == len(shapes[0]) else (-1,) * len(shapes[0])
        lengths = any(-1 in (port.shape or ())[1:] for port in self._inputs)
        sizes = (
            seen[0] if len(set(seen)) == 1 and (size == seen[0] or not lengths) else -1
            for size, *seen in zip(known, *shapes, strict=False)
        )
        return Port(declared.name, declared.datatype, (-1, *list(sizes)[1:]))

    def _samples(self) -> tuple[Sample, ...]:
        samples, size = list[Sample](), 0
        for batch, answer in zip(self._study.checks, self._answers, strict=True):
            repeats = disagreement(self._examiner.original.run(batch.arrays), answer) is None
            sample = Sample(Packed.of(batch.arrays), Packed.of(answer if repeats else {}))
            size += len(sample.inputs.data) + len(sample.outputs.data)
            if size <= _SAMPLE_BYTES or not samples:
                samples.append(sample)
        return tuple(samples)

    def _tables_left(self, lifted: Sequence[str], dense: Graph) -> dict[str, str]:
        left = {name: f"it is looked up inside a {holder}" for name, holder in self._lookups.nested_tables.items()}
        for name, sites in self._lookups.tables.items():
            if name in dense.weights:
                otherwise = "the graph also uses it whole" if name in lifted else "lifting was not possible"
                left[name] = next((site.stays for site in sites if site.stays), otherwise)
        return left


def _shared_inputs(
    patterns: Sequence[str] | None, ports: Sequence[Port], examples: Sequence[Arrays]
) -> tuple[str, ...]:
    """Strings are left out: their rows are still broadcast, but not compared."""
    names = [port.name for port in ports]
    if patterns is None:
        ranking = [example for example in examples if any(array.shape[:1] > (1,) for array in example.values())]
        chosen = {name for name in names if ranking and all(example[name].shape[:1] == (1,) for example in ranking)}
    else:
        for pattern in patterns:
            if not any(matches(name, pattern) for name in names):
                raise SettingsError(
                    f"setting shared_inputs: no input matches {quote(pattern)}; {nearest(pattern, names)}"
                )
        chosen = {name for name in names if any(matches(name, pattern) for pattern in patterns)}
    return tuple(port.name for port in ports if port.name in chosen and port.datatype != "BYTES")
