"""Pipeline parallelism: each stage runs some of the layers, and passes the activations on.

The stages form a ring and take layers in turn, so a microbatch goes round it several times. With
four stages and eight layers, stage 0 runs layers 0 and 4, and its ticks serve the microbatches

    tick     0  1  2  3  4  5  6  7  8  9  10
    stage 0  a  b  c  d  a  b  c  d  .  .  .
    stage 3  .  .  .  a  b  c  d  a  b  c  d

Between steps the layers rest as under FSDP, with the stages as further shards, and each stage
collects its own when a microbatch begins. So a checkpoint knows nothing of stages, any number of
layers will do, and whatever comes before or after the pipeline runs as it would under FSDP.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec

from durax.config import Config
from durax.model.execution import Execution, LayerContext, is_maximum
from durax.model.layer_kinds import LayerKind, pattern_period
from durax.parallel.sharding import RULES, constrain, mesh_axes, on_each_shard, shard_count, spec

_AXIS = "pipeline"

# Runs one period of layers: `(x, context, layers) -> (x, sums)`.
Block = Callable[[jax.Array, LayerContext, Any], tuple[jax.Array, Any]]


class PipelineSchedule(NamedTuple):
    stages: int
    microbatches: int
    blocks: int  # whole periods of the pattern of layers
    blocks_per_turn: int

    @classmethod
    def of(
        cls, stages: int, microbatches: int, layers_per_stage: int, blocks: int, period: int
    ) -> "PipelineSchedule":
        blocks_per_turn = min(math.ceil(layers_per_stage / period), math.ceil(blocks / stages))
        return cls(stages, max(microbatches, stages), blocks, blocks_per_turn)

    @property
    def rounds(self) -> int:
        return math.ceil(self.blocks / (self.stages * self.blocks_per_turn))

    @property
    def ticks(self) -> int:
        return self.rounds * self.microbatches + self.stages - 1

    @property
    def idle_share(self) -> float:
        """While the ring fills and drains, and in the last round's turns that have no layer."""
        turns = self.stages * self.ticks * self.blocks_per_turn
        return 1 - self.blocks * self.microbatches / turns


def idle_share(config: Config, mesh: Mesh) -> float:
    """The share of its time in the pipeline for which a stage has nothing useful to do."""
    model, asked, period = config.model, config.execution, pattern_period(config.model)
    blocks = (model.num_layers - model.first_num_dense_layers) // period
    if mesh.shape[_AXIS] == 1 or not blocks:
        return 0.0
    sizes = asked.num_pipeline_microbatches, asked.num_layers_per_pipeline_stage
    return PipelineSchedule.of(mesh.shape[_AXIS], *sizes, blocks, period).idle_share


def applies(kinds: Sequence[LayerKind], context: LayerContext) -> bool:
    """Leading dense layers are too few for it, and sampling has too few rows and a cache."""
    is_sampling = context.cache_start is not None
    if _AXIS not in mesh_axes("batch") or kinds[0].group.startswith("dense_") or is_sampling:
        return False
    stages = jax.sharding.get_abstract_mesh().shape[_AXIS]
    microbatches = max(context.execution.pipeline_microbatches, stages)
    return len(context.tokens) % (shard_count("batch") // stages * microbatches) == 0


def run_pipeline(
    block: Block, period: int, context: LayerContext, x: jax.Array, stacked: Any
) -> tuple[jax.Array, Any]:
    """Like `jax.lax.scan` of `block` over `stacked`. Each block has `period` layers."""
    execution = context.execution
    blocks = len(jax.tree.leaves(stacked)[0])
    stages = jax.sharding.get_abstract_mesh().shape[_AXIS]
    sizes = execution.pipeline_microbatches, execution.layers_per_stage
    schedule = PipelineSchedule.of(stages, *sizes, blocks, period)
    split = PartitionSpec(_AXIS)
    x, sums = jax.shard_map(
        functools.partial(_run_stage, block, schedule),
        in_specs=(split, split, PartitionSpec(), split),
        out_specs=split,
        axis_names={_AXIS},
        check_vma=False,
    )(
        jnp.arange(stages),
        _to_microbatches(schedule, x),
        jax.tree.map(functools.partial(_to_microbatches, schedule), context),
        jax.tree.map(functools.partial(_to_stages, schedule), stacked),
    )
    x = constrain(_from_microbatches(schedule, x), "batch", "length")
    return x, jax.tree.map(functools.partial(_from_stages, schedule), sums)


def _run_stage(
    block: Block,
    schedule: PipelineSchedule,
    stage: jax.Array,  # [1]
    x: jax.Array,  # [this stage's share of the microbatches, rows, length, embed]
    context: LayerContext,  # of arrays [microbatches, rows, ...]
    layers: Any,  # [this stage's blocks, ...]
) -> tuple[jax.Array, Any]:
    """One stage's whole schedule. Gives its share of the finished rows, and its blocks' sums."""
    stages, microbatches, blocks, blocks_per_turn = schedule
    stage, rounds = stage[0], schedule.rounds
    # A gather would do, but its gradient is a bfloat16 sum, which the CPU compiler aborts on.
    inputs = _exchanged(jnp.broadcast_to(x, (stages, *x.shape))).reshape(-1, *x.shape[1:])
    if context.execution.grad_dtype == jnp.float32:
        # The ticks add up a weight's gradient in the weight's own type.
        layers = jax.tree.map(lambda a: jnp.float32(a) if a.dtype == jnp.bfloat16 else a, layers)

    def one_block(x: jax.Array, microbatch: jax.Array, place: jax.Array) -> Any:
        x = _in_transit(x)
        # Picked under remat, or the backward pass would keep a copy of the weights for each tick.
        y, sums = block(x, _pick(context, microbatch), _pick(layers, place))
        turn, within = divmod(place, blocks_per_turn)
        exists = (turn * stages + stage) * blocks_per_turn + within < blocks
        return _in_transit(jnp.where(exists, y, x)), sums

    def tick(carry: Any, now: jax.Array) -> Any:
        arrived, outputs = carry
        # As many microbatches as there are stages go through all rounds, and then the next ones.
        served = jnp.clip(now - stage, 0, rounds * microbatches - 1)
        is_busy, turn = served == now - stage, served // stages % rounds
        microbatch = served // (stages * rounds) * stages + served % stages
        x = _in_transit(jnp.where((stage == 0) & (turn == 0), inputs[microbatch], arrived))
        places = turn * blocks_per_turn + jnp.arange(blocks_per_turn)
        run = _with_remat(one_block, context.execution)
        x, sums = jax.lax.scan(lambda x, place: run(x, microbatch, place), x, places)
        # The last stage's last write to each place is the finished microbatch.
        outputs = jax.lax.dynamic_update_index_in_dim(outputs, x, microbatch, 0)
        onward = jax.lax.ppermute(x, _AXIS, [(i, (i + 1) % stages) for i in range(stages)])
        # An idle tick's sums get a turn past the last, and so count for no block.
        return (onward, outputs), (jnp.where(is_busy, turn, rounds), sums)

    first = _in_transit(inputs[0]), _in_transit(jnp.zeros_like(inputs))
    (_, outputs), (turns, sums) = jax.lax.scan(tick, first, jnp.arange(schedule.ticks))

    def by_block(path: Any, by_tick: jax.Array) -> jax.Array:
        join = jax.ops.segment_max if is_maximum(path) else jax.ops.segment_sum
        return jax.lax.collapse(join(by_tick, turns, rounds), 0, 2)

    return _exchanged(outputs.reshape(stages, *x.shape))[-1], jax.tree.map_with_path(by_block, sums)


def _with_remat(function: Any, execution: Execution) -> Any:
    """Even `none` needs some, to pick the weights again."""
    if execution.remat_policy != "none":
        return execution.with_remat(function)
    return jax.checkpoint(function, policy=jax.checkpoint_policies.dots_saveable)


def _pick(tree: Any, index: jax.Array) -> Any:
    return jax.tree.map(lambda array: jax.lax.dynamic_index_in_dim(array, index, 0, False), tree)


def _exchanged(pieces: jax.Array) -> jax.Array:
    """Piece `i` goes to stage `i`, and piece `j` of the result comes from stage `j`."""
    # Left to the compiler, every device would first gather its whole stage's pieces.
    split = spec(*_transit_names(pieces))
    exchange = functools.partial(jax.lax.all_to_all, axis_name=_AXIS, split_axis=0, concat_axis=0)
    return on_each_shard(exchange, split, split)(pieces)


def _in_transit(x: jax.Array) -> jax.Array:
    return constrain(x, *_transit_names(x))


def _transit_names(x: jax.Array) -> tuple[str | None, ...]:
    """Activations are sent and kept in pieces, though tensor parallelism works on them whole."""
    width = None if x.shape[-1] % shard_count("in_transit") else "in_transit"
    return (*[None] * (x.ndim - 3), "batch", "length", width)


def _shards_before_the_stages() -> int:
    mesh, order = jax.sharding.get_abstract_mesh(), RULES["batch"]
    earlier = [axis for axis in mesh_axes("batch") if order.index(axis) < order.index(_AXIS)]
    return math.prod(mesh.shape[axis] for axis in earlier)


def _to_microbatches(schedule: PipelineSchedule, array: jax.Array) -> jax.Array:
    """`[rows, ...]` to `[microbatches, rows of one, ...]`. Every row stays on its device."""
    stages, before = schedule.stages, _shards_before_the_stages()
    after = shard_count("batch") // (before * stages)
    grid = array.reshape(
        before, stages, after, schedule.microbatches // stages, -1, *array.shape[1:]
    )
    grid = jnp.moveaxis(grid, (1, 3), (0, 1))
    return grid.reshape(schedule.microbatches, -1, *array.shape[1:])


def _from_microbatches(schedule: PipelineSchedule, array: jax.Array) -> jax.Array:
    stages, before = schedule.stages, _shards_before_the_stages()
    after = shard_count("batch") // (before * stages)
    grid = array.reshape(
        stages, schedule.microbatches // stages, before, after, -1, *array.shape[2:]
    )
    return jnp.moveaxis(grid, (0, 1), (1, 3)).reshape(-1, *array.shape[2:])


def _to_stages(schedule: PipelineSchedule, layers: jax.Array) -> jax.Array:
    """Reorder the blocks so that those of each stage are side by side."""
    stages, _, blocks, blocks_per_turn = schedule
    missing = schedule.rounds * stages * blocks_per_turn - blocks
    # Stand-ins fill the last round. They are real weights, so that their unused results are finite.
    layers = jnp.concatenate([layers, jnp.repeat(jax.lax.stop_gradient(layers[:1]), missing, 0)])
    grid = layers.reshape(schedule.rounds, stages, blocks_per_turn, *layers.shape[1:])
    return grid.swapaxes(0, 1).reshape(layers.shape)


def _from_stages(schedule: PipelineSchedule, sums: jax.Array) -> jax.Array:
    stages, _, blocks, blocks_per_turn = schedule
    grid = sums.reshape(stages, schedule.rounds, blocks_per_turn, *sums.shape[1:])
    return grid.swapaxes(0, 1).reshape(sums.shape)[:blocks]
