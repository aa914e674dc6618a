"""Each rule turns one parameter's gradient into a direction, in float32."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from durax.config import OptimizerConfig
from durax.kernels.platforms import fast_product_type
from durax.model.params import ParamLayout
from durax.parallel.sharding import ANY

Slots = dict[str, jax.Array]


# The axes that are taken to grow in proportion to the width.
_WIDE = {"embed", "expert_embed", "mlp", "heads", "joined", ANY}


class Slot(NamedTuple):
    """An array that a rule keeps between steps. It has the parameter's shape, less some axes."""

    is_first_moment: bool = False
    averaged_axes: tuple[int, ...] = ()


class Update(NamedTuple):
    param: jax.Array
    gradient: jax.Array
    layout: ParamLayout
    number: jax.Array  # 1 for the first update


class UpdateRule(Protocol):
    def slots(self, layout: ParamLayout) -> dict[str, Slot]: ...

    def advance(self, slots: Slots, update: Update) -> Slots:
        """The slots after they have seen this gradient."""

    def direction(self, slots: Slots, update: Update) -> jax.Array:
        """What to subtract at a rate of 1, given the advanced slots."""


def _blend(old: jax.Array, new: jax.Array, decay: Any) -> jax.Array:
    return decay * old + (1 - decay) * new


@dataclasses.dataclass(frozen=True)
class Adam:
    config: OptimizerConfig

    def slots(self, layout: ParamLayout) -> dict[str, Slot]:
        return {"mu": Slot(is_first_moment=True), "nu": Slot()}

    def advance(self, slots: Slots, update: Update) -> Slots:
        return {
            "mu": _blend(slots["mu"], update.gradient, self.config.adam_b1),
            "nu": _blend(slots["nu"], jnp.square(update.gradient), self.config.adam_b2),
        }

    def direction(self, slots: Slots, update: Update) -> jax.Array:
        config = self.config
        mu = slots["mu"] / (1 - config.adam_b1**update.number)
        nu = slots["nu"] / (1 - config.adam_b2**update.number)
        return mu / (jnp.sqrt(nu + config.adam_eps_root) + config.adam_eps)


@dataclasses.dataclass(frozen=True)
class Sgd:
    momentum: float

    def slots(self, layout: ParamLayout) -> dict[str, Slot]:
        return {"mu": Slot(is_first_moment=True)} if self.momentum else {}

    def advance(self, slots: Slots, update: Update) -> Slots:
        return {name: self.momentum * mu + update.gradient for name, mu in slots.items()}

    def direction(self, slots: Slots, update: Update) -> jax.Array:
        return slots.get("mu", update.gradient)


class Adafactor:
    """Shazeer and Stern (2018): no momentum, and steps relative to the parameter's own size."""

    def slots(self, layout: ParamLayout) -> dict[str, Slot]:
        if layout.kind == "vector":
            return {"nu": Slot()}
        inputs, outputs = matrix_axes(layout)
        return {"rows": Slot(averaged_axes=outputs), "columns": Slot(averaged_axes=inputs)}

    def advance(self, slots: Slots, update: Update) -> Slots:
        square, decay = jnp.square(update.gradient) + 1e-30, 1 - update.number**-0.8
        return {
            name: _blend(slots[name], square.mean(slot.averaged_axes, keepdims=True), decay)
            for name, slot in self.slots(update.layout).items()
        }

    def direction(self, slots: Slots, update: Update) -> jax.Array:
        if update.layout.kind == "vector":
            axes = tuple(range(-len(update.layout.axes), 0))
            direction = update.gradient * jax.lax.rsqrt(slots["nu"])
        else:
            inputs, outputs = matrix_axes(update.layout)
            axes, rows = inputs + outputs, slots["rows"]
            direction = update.gradient * jax.lax.rsqrt(rows / rows.mean(inputs, keepdims=True))
            direction *= jax.lax.rsqrt(slots["columns"])
        size, param_size = (
            jnp.sqrt(jnp.square(x).mean(axes, keepdims=True)) for x in (direction, update.param)
        )
        return direction / jnp.maximum(size, 1) * jnp.maximum(param_size, 1e-3)


def matrix_axes(layout: ParamLayout) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """One matrix's input and output axes. Those before them count layers and experts."""
    inputs, outputs = layout.input_axes or 1, layout.output_axes or 1
    return tuple(range(-inputs - outputs, -outputs)), tuple(range(-outputs, 0))


@dataclasses.dataclass(frozen=True)
class Muon:
    """Jordan et al. (2024): Nesterov momentum, made nearly orthogonal for each matrix."""

    config: OptimizerConfig

    def slots(self, layout: ParamLayout) -> dict[str, Slot]:
        return {"mu": Slot(is_first_moment=True)}

    def advance(self, slots: Slots, update: Update) -> Slots:
        return {"mu": _blend(slots["mu"], update.gradient, self.config.muon_beta)}

    def direction(self, slots: Slots, update: Update) -> jax.Array:
        beta, (_, gradient, layout, count) = self.config.muon_beta, update
        ahead = _blend(slots["mu"] / (1 - beta ** (count + 1)), gradient / (1 - beta**count), beta)
        # Queries, keys and values share one array, as do gate and up, but each is its own matrix.
        return layout.join([self._orthogonal(part) for part in layout.split(ahead)], ahead.shape)

    def _orthogonal(self, x: jax.Array) -> jax.Array:
        inputs, outputs = x.shape[-2:]
        x = _newton_schulz(x.mT).mT if inputs > outputs else _newton_schulz(x)
        return x * self.scale(inputs, outputs)

    def scale(self, inputs: float, outputs: float) -> float:
        """What multiplies the orthogonal update of a matrix with these sizes."""
        if rms := self.config.muon_consistent_rms:
            return rms * math.sqrt(max(inputs, outputs))
        return math.sqrt(max(1, outputs / inputs))


def _newton_schulz(wide: jax.Array) -> jax.Array:
    """Move every singular value of each `[..., short, long]` matrix close to 1."""

    def product(a: jax.Array, b: jax.Array) -> jax.Array:
        # Only the factors are rounded: in 16 bits, the coefficients would be another polynomial's.
        dtype = fast_product_type()
        return jnp.matmul(a.astype(dtype), b.astype(dtype), preferred_element_type=jnp.float32)

    def iterate(_: int, x: jax.Array) -> jax.Array:
        gram = product(x, x.mT)
        return 3.4445 * x + product(-4.7750 * gram + 2.0315 * product(gram, gram), x)

    norm = jnp.linalg.norm(wide, axis=(-2, -1), keepdims=True)
    return jax.lax.fori_loop(0, 5, iterate, wide / (norm + 1e-8))


def mup_factor(
    rule: UpdateRule, layout: ParamLayout, shape: Sequence[int], widening: float
) -> float:
    """muP (Yang et al., 2022), for a model `widening` times as wide as the one that was tuned.

    Each matrix's update is scaled so that it changes its outputs as much as at the base width.
    Embeddings, the head and vectors keep the rate: the model scales the logits instead.
    """
    if layout.kind != "matrix" or widening == 1:
        return 1.0
    input_growth, output_growth = (
        widening if any(layout.axes[axis] in _WIDE for axis in axes) else 1.0
        for axes in matrix_axes(layout)
    )
    if layout.has_fixed_inputs:
        input_growth = 1.0
    if not isinstance(rule, Muon):
        # Adam moves every entry by about the rate, and an output sums over all its inputs.
        return 1 / input_growth
    # Muon's scale is the update's spectral norm, which should follow the root of outputs / inputs.
    inputs, outputs = (math.prod(shape[axis] for axis in axes) for axes in matrix_axes(layout))
    if layout.parts:
        outputs = outputs * layout.parts[0] // sum(layout.parts)
    at_base = rule.scale(inputs / input_growth, outputs / output_growth)
    return at_base * math.sqrt(output_growth / input_growth) / rule.scale(inputs, outputs)
