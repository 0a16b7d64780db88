"""The forward pass of every fused family: the stages for each part that a `Decoder` can be made of."""

from typing import Any

import numpy as np

from inference.llm.families.description import (
    Attention,
    Branch,
    Decoder,
    Experts,
    FeedForward,
    GatedDeltaNet,
    LayerInputs,
    LinearAttention,
    Mamba2,
    Module,
    Part,
    Rope,
    ShortConvolution,
)
from inference.llm.kernels.attention import MASKED_SCORE, Heads, attend, join_spans, rotate_and_store
from inference.llm.kernels.experts import mix, route, sort_by_expert
from inference.llm.kernels.formats import FLOAT32
from inference.llm.kernels.layers import Activations, Rows
from inference.llm.kernels.memory import allocate_lazy_zeros, allocate_row_buffer
from inference.llm.kernels.program import Stage, StepCount
from inference.llm.kernels.recurrent import CHANNELS, convolve, gated_norm, scan
from inference.llm.kernels.rows import activate, add_branch, soft_cap
from inference.llm.quantize import Matrix, pad_to_panel
from inference.llm.runners.batch import Batch, TokenRows
from inference.llm.runners.packer import Packer
from inference.llm.runners.stages import Stages


class DecoderStages(Stages):
    """Each part reads `inputs`, and writes its result to `target` or, with `add`, adds it."""

    def __init__(self, decoder: Decoder, packer: Packer, batch: Batch) -> None:
        embedding, head = packer.pack_embedding_and_head()
        head_layer = decoder.skeleton.get_output_embeddings()
        super().__init__(packer, batch, head_layer.out_features)
        self.caches: dict[Attention, np.ndarray] = {}  # [keys and values, head, block, bytes]
        self.states: list[np.ndarray] = []  # [slot, floats]
        mixers = [part for part in decoder.parts if isinstance(part, Attention | ShortConvolution | LinearAttention)]
        self._last_writer = [part for part in mixers if not getattr(part, "cache_of", None)][-1]
        self._hidden = Activations(batch.max_rows, embedding.inputs)
        self._add_embedding_lookup(embedding, decoder.embedding_scale, self._hidden.floats)
        if decoder.layer_inputs:
            self._layer_inputs = self._make_layer_inputs(decoder.layer_inputs)
        for branch in decoder.branches:
            self._add_branch(branch, self._hidden, self._hidden.floats, True)
            self._hidden.packed_for = None
        normalized = self.normalize(decoder.norm, self._hidden, "final", head.scheme)
        self.logits = allocate_row_buffer(batch.max_rows, head.height)
        self.multiply(head, {packer.names[head_layer]: head_layer.out_features}, normalized, self.logits)
        if decoder.logit_cap:
            self.add(soft_cap(self.logits, decoder.logit_cap, head.height))

    def _add_part(self, part: Part, inputs: Activations, target: np.ndarray, add: bool, depth: int) -> None:
        match part:
            case Branch():
                return self._add_branch(part, inputs, target, add, depth)
            case Experts():
                return self._add_experts(part, inputs, target, add)
            case FeedForward():
                result = self._add_feed_forward(part, inputs)
            case Attention():
                result = self._add_attention(part, inputs)
            case ShortConvolution():
                result = self._convolve(part.convolution, self.add_projection((part.projection,), inputs), gated=True)
                self._mark_state_written(part)
            case GatedDeltaNet():
                result = self._add_delta_net(part, inputs)
            case Mamba2():
                result = self._add_mamba(part, inputs)
        self.add_linear((part.output,), result, target, add)

    def _add_branch(self, branch: Branch, inputs: Activations, target: np.ndarray, add: bool, depth: int = 0) -> None:
        width, post_norm = inputs.width, branch.post_norm
        inputs = self.normalize(branch.norm, inputs, ("normalized", depth)) if branch.norm else inputs
        direct = not (post_norm or branch.gate or branch.scale != 1 or branch.rescale is not None)
        result = target if direct else self.get_buffer(("branch", depth), width)
        for i, part in enumerate(branch.parts):
            self._add_part(part, inputs, result, i > 0 or (direct and add), depth + 1)
        if not direct:
            gate = self.add_projection((branch.gate,), inputs, scheme=FLOAT32) if branch.gate else None
            weight = (
                self.packer.load_norm_weight(post_norm, width) if post_norm else np.ones(width, np.float32)
            ) * branch.scale
            rescale = 1 if branch.rescale is None else self.packer.load_floats(branch.rescale).item()
            arguments = result, weight, post_norm.epsilon if post_norm else 0, gate, target, add, rescale, width
            self.add(add_branch(*arguments, normalized=bool(post_norm), gated=bool(branch.gate)))

    def _mark_state_written(self, part: Part) -> None:
        """After the last write to a cache or state, rows that need no logits have served their purpose."""
        if part is self._last_writer:
            self.rows = self.batch.outputs

    # Embeddings

    def _add_embedding_lookup(self, table: Matrix, scale: float, target: np.ndarray) -> None:
        batch = self.batch
        batch.feeds.append(
            lambda: np.multiply(table.dequantize_rows(batch.tokens[: batch.rows]), scale, target[: batch.rows])
        )

    def _make_layer_inputs(self, inputs: LayerInputs) -> np.ndarray:
        """[row, layer, channel]"""
        table, width = self.packer.pack_linear((inputs.table,), self.packer.outer_scheme), inputs.width
        embedded, projected = allocate_lazy_zeros((2, self.batch.max_rows, table.inputs))
        self._add_embedding_lookup(table, inputs.table.scalar_embed_scale, embedded)
        self.add_linear((inputs.projection,), self._hidden, projected, False)
        norm = self.packer.load_norm_weight(inputs.norm, width), inputs.norm.epsilon
        arguments = projected.reshape(-1, width), *norm, None, embedded.reshape(-1, width), True, 0.5**0.5, width
        self.add(add_branch(*arguments, normalized=True, gated=False), tasks_per_row=table.inputs // width)
        return embedded.reshape(self.batch.max_rows, -1, width)

    # Attention

    def _add_attention(self, part: Attention, inputs: Activations) -> Activations:
        batch, capacity = self.batch, self.batch.capacity
        heads = Heads(part.queries, part.keys, part.size, part.gated, capacity.float16_cache)
        if not part.cache_of:
            self.caches[part] = allocate_lazy_zeros(
                (2, heads.keys, capacity.blocks, heads.cache_bytes(1) // (2 * heads.keys)), "B"
            )
        joined, new = self.add_projection(part.projections, inputs), heads.keys * heads.size
        keys, values = (None, None) if part.cache_of else (joined[:, heads.queries * heads.stride :], joined[:, -new:])
        tables = batch.positions, batch.tables, batch.all_tables
        cached = joined, *tables, self.caches[part.cache_of or part], capacity.blocks
        norms = [self.packer.load_norm_weight(norm, part.size) for norm in part.norms]
        norm = (np.stack([norms[0], norms[-1]]), part.norms[0].epsilon) if norms else (None, 0)
        angles, options = (
            self.get_shared(self._allocate_angles, None, part.rope),
            {"normalized_values": part.normalized_values},
        )
        options |= {"normalized": bool(norms), "stores": not part.cache_of}
        rotary = 2 * len(part.rope.frequencies)
        self.add(
            rotate_and_store(*cached, keys, values, angles, *norm, part.scale, heads=heads, rotary=rotary, **options)
        )
        self._mark_state_written(part)

        partials = self.get_shared(
            allocate_lazy_zeros, "partials", (batch.max_rows * batch.spans.max_count * heads.queries * heads.partial,)
        )
        spans = part.window or capacity.context, batch.spans.array, batch.spans.max_count, partials
        call = attend(*cached, batch.tiles, self.rows.tiles.array, *spans, heads=heads)
        self.stages.append(Stage(call, self.rows.tile_spans, heads.keys))
        sinks = (
            np.full(heads.queries, MASKED_SCORE, np.float32)
            if part.sinks is None
            else self.packer.load_floats(part.sinks)
        )
        result = self.get_activations("mixed", heads.queries * heads.size)
        arguments = joined, batch.positions, sinks, *spans, *result.as_kernel_outputs(self.scheme)
        self.add(join_spans(*arguments, heads=heads, scheme=self.scheme))
        return result

    def _allocate_angles(self, rope: Rope) -> np.ndarray:
        batch, angles = self.batch, allocate_row_buffer(self.batch.max_rows, 2 * len(rope.frequencies) + 1)

        def fill_angles() -> None:
            angles[: batch.rows] = rope.compute_angles(batch.positions[: batch.rows], batch.lengths[: batch.rows])

        batch.feeds.append(fill_angles)
        return angles

    # Recurrent layers

    def _allocate_state(self, size: int) -> tuple[np.ndarray, ...]:
        """The first arguments of a recurrent kernel."""
        batch = self.batch
        self.states.append(allocate_lazy_zeros((batch.capacity.state_slots, size)))
        return batch.sequences, batch.order, batch.positions, batch.snapshots, self.states[-1]

    def _convolve(self, layer: Module, inputs: np.ndarray, gated: bool = False) -> Activations:
        width, _, taps = layer.weight.shape
        bias = np.zeros(width, np.float32) if layer.bias is None else self.packer.load_floats(layer.bias)
        filters = np.vstack([self.packer.load_floats(layer.weight)[:, 0].T, bias]).copy(order="C")
        result = self.get_activations("convolved", width)
        result.packed_for = None
        arguments = *self._allocate_state(width * (taps - 1)), inputs, filters, result.floats, width
        self.stages.append(Stage(convolve(*arguments, taps=taps, gated=gated), self.batch.segments, width // CHANNELS))
        return result

    def _add_delta_net(self, part: GatedDeltaNet, inputs: Activations) -> Activations:
        keys, values = part.shape.keys, part.shape.values
        joined = self.add_projection(part.projections, inputs)
        controls = self.add_projection(
            part.controls, inputs, "controls", FLOAT32
        )  # An error in a decay would compound.
        qkv = self._convolve(part.convolution, joined).floats
        rows = qkv, qkv[:, keys:], qkv[:, 2 * keys :], controls, controls[:, pad_to_panel(part.shape.value_heads) :]
        return self._scan(part, rows, joined[:, -values:], np.zeros(part.shape.value_heads), part.shape.value_size)

    def _add_mamba(self, part: Mamba2, inputs: Activations) -> Activations:
        keys, values = part.shape.keys, part.shape.values
        joined = self.add_projection((part.projection,), inputs)
        vkq = self._convolve(part.convolution, joined[:, values:]).floats
        rows = vkq[:, values + keys :], vkq[:, values:], vkq, joined[:, 2 * (values + keys) :], None
        return self._scan(part, rows, joined, self.packer.load_floats(part.skip), values // part.shape.key_heads)

    def _scan(self, part: Any, rows: tuple, gates: np.ndarray, skip: np.ndarray, norm_size: int) -> Activations:
        shape, floats, delta_rule = part.shape, self.packer.load_floats, isinstance(part, GatedDeltaNet)
        constants = np.array([np.exp(floats(part.log_decay)), floats(part.step_bias), skip], np.float32)
        result = self.get_activations("mixed", shape.values)
        arguments = *self._allocate_state(shape.key_size * shape.values), *rows, constants, result.floats
        call = scan(*arguments, shape=shape, delta_rule=delta_rule)
        self.stages.append(Stage(call, self.batch.segments, shape.values // shape.strip))
        self._mark_state_written(part)
        norm = self.packer.load_norm_weight(part.norm, shape.values), part.norm.epsilon, norm_size
        options = {"gate_first": not delta_rule, "scheme": self.scheme}
        self.add(gated_norm(gates, *norm, *result.as_kernel_outputs(self.scheme), shape.values, **options))
        return result

    # Feed-forward layers

    def _add_feed_forward(self, part: FeedForward, inputs: Activations) -> Activations:
        joined, width = self.add_projection(part.projections, inputs), part.output.in_features
        ups = joined[:, width:] if part.layer_input is None else self._layer_inputs[:, part.layer_input]
        result, options = self.get_activations("activated", width), {"function": part.activation, "scheme": self.scheme}
        self.add(activate(joined, ups, 0, 0, *result.as_kernel_outputs(self.scheme), width, **options))
        return result

    def _add_experts(self, part: Experts, inputs: Activations, target: np.ndarray, add: bool) -> None:
        stacks, active, count = part.stacks, part.active, len(part.router.weight)
        pairs, max_pairs = (
            self.get_shared(self._create_pair_rows, None, self.rows, count, active),
            self.batch.max_rows * active,
        )
        choices, pair_rows = self.get_shared(allocate_lazy_zeros, "pairs", (2, max_pairs), np.int64)
        weights, cursors = self.get_shared(allocate_lazy_zeros, "weights", (max_pairs,)), np.zeros(count, np.int64)
        routed = self.normalize(part.router_norm, self._hidden, "routed", FLOAT32) if part.router_norm else inputs
        logits = self.add_projection((part.router,), routed, scheme=FLOAT32)  # Rounding would change which experts win.
        scales = np.ones(count, np.float32) if part.scales is None else self.packer.load_floats(part.scales)
        self.add(route(logits, scales, count, active, part.renormalize, choices, weights))
        sorted_rows = pair_rows, pairs.tokens, pairs.experts, pairs.runs, pairs.run_count.array
        call = sort_by_expert(choices, pairs.count.array, count, active, cursors, *sorted_rows)
        self.stages.append(Stage(call, StepCount(1, 1)))

        gate_up = self.packer.pack_experts(stacks, "gate_up_proj", lambda: self.measure_importance(inputs, self.scheme))
        down, name = self.packer.pack_experts(stacks, "down_proj"), self.packer.names[stacks]
        joined, results = (
            self.get_shared(allocate_row_buffer, role, max_pairs, m.height) for role, m in enumerate([gate_up, down])
        )
        activated = self.get_shared(Activations, "experts", max_pairs, down.inputs)
        self.multiply(gate_up, {f"{name}.gate_up_proj": gate_up.height}, inputs, joined, pairs=pairs, gather=True)
        clamps = getattr(stacks, "alpha", 0), getattr(stacks, "limit", 0)
        arguments = joined, joined[:, down.inputs :], *clamps, *activated.as_kernel_outputs(down.scheme), down.inputs
        self.stages.append(Stage(activate(*arguments, function=part.activation, scheme=down.scheme), pairs.count))
        self.multiply(down, {f"{name}.down_proj": down.height}, activated, results, pairs=pairs)
        self.add(mix(results, pair_rows, weights, active, target, add, down.height))

    def _create_pair_rows(self, tokens: TokenRows, experts: int, active: int) -> Rows:
        pairs = Rows(self.batch.max_rows * active, experts)
        self.batch.feeds.append(lambda: pairs.set(tokens.count.array[0] * active, tokens.adapter_tasks.array[0] > 0))
        return pairs
