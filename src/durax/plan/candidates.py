"""The ways to divide a step among some devices, each with a guess at its time and memory.

The guesses come from the model's sizes alone. They only decide what is worth compiling.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from durax.config import Config
from durax.config.division import BATCH_AXES, network_sizes
from durax.config.schema import MESH_AXES
from durax.config.validation import mesh_conflicts
from durax.errors import ConfigError
from durax.model import remat
from durax.model.layer_kinds import pattern_period
from durax.model.pipeline import Schedule
from durax.plan.hardware import Hardware
from durax.plan.traffic import Exchange, step_seconds, total_traffic

Sizes = Mapping[str, int]

# The outermost first. The others are too talkative for the network, or pointless within a slice.
_AXES = {
    "dcn": ("data", "pipeline", "fsdp", "expert"),
    "ici": ("data", "fsdp", "context", "expert", "tensor"),
}
# Rough shares of a dense layer's forward pass. Its last product is never computed again.
_FORWARD_SHARES = {"qkv_proj": 0.12, "context": 0.1, "out_proj": 0.08, "mlpwi": 0.45, "norms": 0.05}


class Layout(NamedTuple):
    ici: Sizes
    dcn: Sizes
    accumulation: int
    rows: int  # of a microbatch

    @property
    def shape(self) -> dict[str, int]:
        return {axis: self.ici[axis] * self.dcn[axis] for axis in MESH_AXES}

    @property
    def pipeline_microbatches(self) -> int:
        """As many as can be, since each shortens the idle time."""
        shape = self.shape
        return self.rows // _batch_shards(shape) * shape["pipeline"]


class Candidate(NamedTuple):
    layout: Layout
    remat_policy: str
    seconds: float
    link_seconds: float  # of all its traffic, hidden or not
    bytes: float


class Workload(NamedTuple):
    """What no layout changes."""

    parameters: int
    dtype: Any
    seconds_of_products: float


def layouts(config: Config, rows_per_step: int, hardware: Hardware) -> Iterator[Layout]:
    """Those that the model's sizes and the batch divide into. DiLoCo's axis stays as it is."""
    counts = {"dcn": hardware.slices, "ici": len(hardware.devices) // hardware.slices}
    options: dict[str, list[Sizes]] = {}
    replicas = _replicas(config, counts)
    for network, count in counts.items():
        fixed = dict.fromkeys(MESH_AXES, 1) | {"diloco": replicas[network]}
        splits = _splits(count // fixed["diloco"], _AXES[network])
        options[network] = [fixed | sizes for sizes in splits]
    if config.optimizer.enable_diloco and math.prod(replicas.values()) == 1:
        # Copies across the slices would become replicas.
        options["dcn"] = [sizes for sizes in options["dcn"] if sizes["data"] == 1]
    for ici in options["ici"]:
        for dcn in options["dcn"]:
            shape = Layout(ici, dcn, 1, 1).shape
            if divides(shape, config, rows_per_step):
                for accumulation in _divisors(rows_per_step // _batch_shards(shape)):
                    yield Layout(ici, dcn, accumulation, rows_per_step // accumulation)


def _replicas(config: Config, counts: Sizes) -> dict[str, int]:
    """The size of DiLoCo's axis on each network. Another number would be another experiment."""
    try:
        across, within = network_sizes(config, counts["dcn"], counts["ici"])
    except ConfigError:  # the user's other axes may be what needs replacing
        asked = {network: config.execution.parallelism(network)["diloco"] for network in counts}
        return {network: counts[network] if n == -1 else n for network, n in asked.items()}
    axis = MESH_AXES.index("diloco")
    return {"dcn": across[axis], "ici": within[axis]}


def divides(shape: dict[str, int], config: Config, rows_per_step: int) -> bool:
    return rows_per_step % _batch_shards(shape) == 0 and not any(mesh_conflicts(config, shape))


def candidates(
    config: Config, hardware: Hardware, work: Workload, choices: Sequence[Layout]
) -> Iterator[Candidate]:
    batches = {(each.accumulation, each.rows) for each in choices}
    configs = {batch: config.updated(batch_settings(*batch), "the search") for batch in batches}
    for layout in choices:
        with_batch = configs[layout.accumulation, layout.rows]
        traffic = total_traffic(_exchanges(config, work, layout), hardware.link_rates)
        link_seconds = sum(each.seconds or 0 for each in traffic)
        compute = work.seconds_of_products / (1 - _idle_share(config, layout))
        for policy in remat.AUTO_POLICIES:
            kept = remat.Kept.under(policy, config.execution)
            seconds = step_seconds(compute * recomputation(policy, kept), traffic)
            size = remat.estimated_bytes(with_batch, layout.shape, work.dtype, policy)
            yield Candidate(layout, policy, seconds, link_seconds, size)


def batch_settings(accumulation: int, rows: int) -> dict[str, Any]:
    return {"global_batch_size": accumulation * rows, "gradient_accumulation_steps": accumulation}


def recomputation(policy: str, kept: remat.Kept) -> float:
    """By what factor remat lengthens the products. The forward pass is a third of them."""
    if policy == "none":
        return 1.0
    saved = {*kept.on_device, *kept.on_host}
    return 1 + sum(share for name, share in _FORWARD_SHARES.items() if name not in saved) / 3


def _idle_share(config: Config, layout: Layout) -> float:
    return _schedule(config, layout).idle_share if layout.shape["pipeline"] > 1 else 0.0


def _schedule(config: Config, layout: Layout) -> Schedule:
    model, period = config.model, pattern_period(config.model)
    blocks = max(1, (model.num_layers - model.first_num_dense_layers) // period)
    sizes = layout.pipeline_microbatches, config.execution.num_layers_per_pipeline_stage
    return Schedule.of(layout.shape["pipeline"], *sizes, blocks, period)


def _exchanges(config: Config, work: Workload, layout: Layout) -> Iterator[Exchange]:
    """The large ones, in 16 bits but for the sum over the copies."""
    model, shape = config.model, layout.shape

    def along(axes: tuple[str, ...], kind: str, size: float) -> Exchange:
        per_slice, slices = (math.prod(n[axis] for axis in axes) for n in (layout.ici, layout.dcn))
        return Exchange(kind, axes, size, per_slice, slices)

    held = work.parameters / (shape["pipeline"] * shape["expert"] * shape["tensor"])
    yield along(("data",), "all-reduce", 4 * held / (shape["fsdp"] * shape["context"]))
    # Each microbatch gathers the weights twice and scatters their gradients.
    microbatches = layout.pipeline_microbatches if shape["pipeline"] > 1 else 1
    yield along(("fsdp", "context"), "all-gather", 6 * held * layout.accumulation * microbatches)
    yield along(("pipeline",), "all-to-all", 4 * held * layout.accumulation / shape["fsdp"])

    # A device's residual stream, summed over the layers and microbatches that it serves.
    tokens = layout.accumulation * layout.rows * config.execution.max_target_length
    stream = 2 * model.emb_dim * model.num_layers * tokens / _batch_shards(shape) / shape["context"]
    yield along(("tensor",), "all-reduce", 5 * stream)
    yield along(("expert",), "all-gather", 5 * stream * shape["expert"])
    yield along(("context",), "all-gather", 3 * stream * shape["context"])  # keys and values
    if shape["pipeline"] > 1:
        yield along(("pipeline",), "collective-permute", 2 * stream / shape["tensor"])


def _batch_shards(shape: Sizes) -> int:
    return math.prod(shape[axis] for axis in BATCH_AXES)


def _splits(count: int, axes: Sequence[str]) -> Iterator[dict[str, int]]:
    """Every way to write `count` as a product over these axes."""
    if len(axes) == 1:
        yield {axes[0]: count}
        return
    for size in _divisors(count):
        yield from ({axes[0]: size} | rest for rest in _splits(count // size, axes[1:]))


def _divisors(number: int) -> list[int]:
    small = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})
