"""DiLoCo (Douillard et al., 2023): replicas train apart, and only now and then pool their progress.

Each replica has weights, an optimizer and guards of its own, on axis 0 of `state["replicas"]`.
`state["params"]` holds the shared weights, from which all of them set out again after each sync.
"""

import functools
import logging
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec

from durax.config import Config
from durax.data.batch import Batch
from durax.model import Params
from durax.model.params import by_name, merged, nested
from durax.optim.state import StochasticRounding, on_devices
from durax.parallel.sharding import as_stored, filled, shardings_of
from durax.train.health import Metrics

logger = logging.getLogger(__name__)

State = dict[str, Any]


class DiLoCo:
    def __init__(
        self,
        config: Config,
        mesh: Mesh,
        learner: State,
        trainable: Params,
        buffers: Params,
    ) -> None:
        """`learner` is the template of the state that one replica would have by itself."""
        self._config, self._buffers = config.optimizer, buffers
        self._count = mesh.shape["diloco"]
        if self._count == 1:
            logger.warning(
                "enable_diloco has one replica here, so nothing trains apart. "
                "Set dcn_diloco_parallelism, or ici_diloco_parallelism within a slice."
            )
        self.template = {
            "params": learner["params"],
            "momentum": jax.tree.map(lambda array: array.update(dtype=jnp.float32), trainable),
            "replicas": jax.tree.map(self._for_each_replica, learner),
        }

    def _for_each_replica(self, array: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        sharding = array.sharding.update(spec=PartitionSpec("diloco", *array.sharding.spec))
        return array.update(shape=(self._count, *array.shape), sharding=sharding)

    def _replicated(self, tree: Any) -> Any:
        return jax.tree.map(lambda x: jnp.broadcast_to(x, (self._count, *x.shape)), tree)

    def restarted(self, state: State, learner: State) -> State:
        """Give every replica these parts of a learner's state. A new optimizer ends momentum."""
        each = {key: self.template["replicas"][key] for key in learner}
        replicate = jax.jit(
            lambda learner: self._replicated(on_devices(learner)),
            out_shardings=shardings_of(each),
        )
        changes = {"params": learner["params"]}
        changes["replicas"] = state.get("replicas", {}) | replicate(learner)
        if "opt_state" in learner:
            momentum = self.template["momentum"]
            changes["momentum"] = filled(momentum, jax.tree.map(lambda _: 0, momentum))
        return state | changes

    def update(
        self, learn: Callable[..., Any], state: State, batch: Batch, keys: Any, *shared: Any
    ) -> tuple[State, Metrics]:
        """Each replica learns from its own rows. At the end of a period, they sync."""

        def on_each_replica(own: State, *arguments: Any) -> Any:
            results = learn(jax.tree.map(lambda x: x[0], own), *arguments)
            return jax.tree.map(lambda x: x[None], results)

        each, rows = PartitionSpec("diloco"), PartitionSpec(None, "diloco")
        replicas, metrics = jax.shard_map(
            on_each_replica,
            in_specs=(each, rows, rows, *[PartitionSpec()] * len(shared)),
            out_specs=each,
            axis_names={"diloco"},
            check_vma=False,
        )(on_devices(state["replicas"]), batch, keys, *shared)

        finished = state["step"] + 1
        params, momentum, own_params = jax.lax.cond(
            finished % self._config.diloco_sync_period == 0,
            functools.partial(self._sync, finished),
            lambda *arrays: arrays,
            *(state["params"], state["momentum"], replicas["params"]),
        )
        replicas |= {"params": own_params}
        return {"params": params, "momentum": momentum, "replicas": replicas}, _pooled(metrics)

    def synced(self, state: State) -> State:
        """The state after a sync now, in the middle of a period."""
        replicas, template = state["replicas"], self.template
        layout = template["params"], template["momentum"], template["replicas"]["params"]
        program = jax.jit(self._sync, out_shardings=shardings_of(layout), donate_argnums=(1, 2, 3))
        arrays = state["params"], state["momentum"], replicas["params"]
        params, momentum, own_params = program(state["step"], *arrays)
        replicas = replicas | {"params": own_params}
        return state | {"params": params, "momentum": momentum, "replicas": replicas}

    def _sync(self, step: jax.Array, shared: Params, momentum: Params, own: Params) -> Any:
        """A step of Nesterov's momentum, with the replicas' mean progress as its gradient."""
        decay, rate = self._config.diloco_outer_momentum, self._config.diloco_outer_lr
        old, momentum, changes = by_name(shared), by_name(momentum), {}
        rounded = StochasticRounding(step)
        means = {name: jnp.float32(array).mean(0) for name, array in by_name(own).items()}
        for name in momentum:
            gradient = old[name] - means[name]
            momentum[name] = decay * momentum[name] + gradient
            change = rate * (decay * momentum[name] + gradient)
            changes[name] = rounded(old[name] - change, old[name].dtype)
        for name in by_name(self._buffers):
            changes[name] = means[name].astype(old[name].dtype)
        shared = as_stored(merged(shared, nested(changes)), self.template["params"])
        own = as_stored(self._replicated(shared), self.template["replicas"]["params"])
        return shared, nested(momentum), own


def _pooled(metrics: Metrics) -> Metrics:
    """One value from the replicas' own. These numbers are all that they exchange between syncs."""
    tokens = metrics["total_weights"]

    def pool(name: str, values: jax.Array) -> jax.Array:
        if name == "total_weights":
            return values.sum()
        if name.startswith("rows/"):
            return jnp.concatenate(list(values), axis=-1)
        if name.endswith("loss"):
            return (values * tokens).sum() / jnp.maximum(tokens.sum(), 1)
        if name in ("skipped", "nonfinite_streak") or "max" in name:
            return values.max()
        return values.min() if name == "expert_load_min" else values.mean(0)

    return {name: pool(name, values) for name, values in metrics.items()}
