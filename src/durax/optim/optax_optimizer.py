"""Any Optax transformation, with the methods of our own optimizer.

The decoder stacks its layers and experts, and fuses some matrices. A rule such as LAMB or Muon has
to see each matrix alone. So the transformation is given one matrix of each stack, and `vmap` runs
it over the rest. One that joins matrices, as a global norm does, gets each as its own array.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from durax import plugins
from durax.config import Config, default_values
from durax.model import Model, Params
from durax.model.params import by_name, name_of, nested, subset
from durax.model.user_model import AnyModel, plug_in_error, refusing
from durax.optim.optimizer import Optimizer, trainable
from durax.optim.state import StochasticRounding, placed
from durax.parallel.sharding import ANY, shardings_of, stored_array

# By names such as `params/layers/mlp/down/kernel` and `optax/0/mu/layers/mlp/down/kernel`.
Arrays = dict[str, Any]

_OWN_RULES_KEYS = ("opt_type", "adam_", "adamw_", "mu_dtype", "muon_", "sgd_")
# Each array adds to the time that compiling takes.
_MOST_ARRAYS = 4096


class MatrixView:
    """The parameters under the names and in the shapes that the transformation sees.

    `layers/mlp/up/kernel` becomes `layers/mlp/up/gate/kernel` and `layers/mlp/up/up/kernel`, each
    `[layers, inputs, outputs]`. With `unstack` it becomes `layers/mlp/up/gate/0/kernel` and so on.
    Without `layouts` the parameters stay as they are stored.
    """

    def __init__(self, template: Params, layouts: Params | None, unstack: bool = False) -> None:
        self._stored, self._unstack = by_name(template), unstack
        self._layouts = by_name(subset(layouts, template)) if layouts else {}
        self.template: Arrays = {} if layouts else self._stored
        self.stacks: dict[str, tuple[int, ...]] = {}  # the sizes of the axes that `vmap` runs over
        for name, layout in self._layouts.items():
            param = self._stored[name]
            stack, axes = layout.stack_shape(param.shape), layout.part_axes(param.ndim)
            skipped = len(stack) if unstack else 0
            parts = jax.eval_shape(layout.split, param)
            for names, part in zip(self._names(name), parts, strict=True):
                shape = part.shape[skipped:]
                array = stored_array(param.sharding.mesh, axes[skipped:], shape, jnp.float32)
                self.template |= dict.fromkeys(names, array)
                if stack and not unstack:
                    self.stacks[names[0]] = stack

    def _names(self, name: str) -> list[list[str]]:
        """For each fused part: its name, or with `unstack` those of all its matrices."""
        layout, (folder, _, last) = self._layouts[name], name.rpartition("/")
        stack = layout.stack_shape(self._stored[name].shape)
        numbers = [f"/{n}" for n in range(math.prod(stack))] if stack and self._unstack else [""]
        parts = [f"/{part}" for part in layout.part_names] or [""]
        return [[f"{folder}{part}{number}/{last}" for number in numbers] for part in parts]

    def split(self, tree: Params) -> Params:
        named = by_name(jax.tree.map(jnp.float32, tree))
        for name, layout in self._layouts.items():
            for names, part in zip(self._names(name), layout.split(named.pop(name)), strict=True):
                each = part.reshape(len(names), *self.template[names[0]].shape)
                named |= dict(zip(names, jnp.unstack(each), strict=True))
        return nested(named)

    def join(self, tree: Params) -> Params:
        named = by_name(tree)
        for name, array in named.items():
            if array.shape != (shape := self.template[name].shape):
                raise ValueError(f"a parameter of shape {shape} got one of {array.shape}")
        for name, layout in self._layouts.items():
            parts = [jnp.stack([named.pop(n) for n in names]) for names in self._names(name)]
            named[name] = layout.join(parts, self._stored[name].shape)
        return nested(named)

    def for_each_matrix(self, function: Callable[[Arrays], Arrays], arrays: Arrays) -> Arrays:
        """The results of a function that takes one matrix of each stack, for all the matrices."""
        results: Arrays = {}
        for stack in sorted({(), *self.stacks.values()}):
            owners = {name for name in self.stacks if self.stacks[name] == stack} or {""}
            results |= self.mapped(function, arrays, owners, len(stack))
        return results

    def mapped(
        self, function: Callable[[Arrays], Arrays], arrays: Arrays, owners: set[str], depth: int
    ) -> Arrays:
        """The results that belong to these stacks. A ValueError if others depend on them."""

        def divided(arrays: Arrays) -> tuple[Arrays, Arrays]:
            own = {name: x for name, x in arrays.items() if self._owner(name) in owners}
            return own, {name: x for name, x in arrays.items() if name not in own}

        own, others = divided(arrays)
        # Any one matrix can stand for another stack, since its results aren't used.
        others = {n: x[(0,) * len(self.stacks.get(self._owner(n), ()))] for n, x in others.items()}

        def run(own: Arrays) -> tuple[Arrays, Arrays]:
            return divided(function(others | own))

        for _ in range(depth):
            run = jax.vmap(run, out_axes=(0, None))
        return run(own)[0]

    def _owner(self, name: str) -> str:
        """The stack that a gradient or a part of the state belongs to. Empty if none."""
        return next((stack for stack in self.stacks if f"/{stack}/" in f"{name}/"), "")


class OptaxOptimizer:
    """The transformation is made anew in the step, from that step's rate, and works in float32."""

    def __init__(self, config: Config, model: AnyModel, factory: Callable[..., Any]) -> None:
        self._factory, self._model = factory, model
        self._peak_rate = config.optimizer.learning_rate
        self.weight_decays: dict[str, float] = {}  # the transformation's own business
        self.trainable = trainable(config, model.template, model.layouts)
        _refuse_own_rules_keys(config, factory)
        is_split = isinstance(model, Model) and not config.optimizer.optax_stacked_layers
        self._view = MatrixView(self.trainable, model.layouts if is_split else None)

        def tried(problem: str, function: Callable[..., Any], *arguments: Any) -> Any:
            with refusing(config, "optimizer", factory, problem), model.context():
                return jax.eval_shape(function, *arguments)

        stacks = self._view.stacks
        one_of_each = {
            f"params/{name}": jax.ShapeDtypeStruct(x.shape[len(stacks.get(name, ())) :], "float32")
            for name, x in self._view.template.items()
        }
        problem = "it should take the learning rate and give an Optax transformation"
        if is_split:
            problem += ". A mask made for the stored arrays needs optax_stacked_layers=true"
        first = tried(problem, self._init, self._peak_rate, one_of_each)
        problem = (
            "its first state depends on the rate, so it can't follow the schedule. "
            "Use the rate in `update`, or store it with optax.inject_hyperparams"
        )
        tried(problem, self._check_only_hyperparameters_hold_the_rate, one_of_each)
        gradients = by_name({"gradients": nested(one_of_each)["params"]})
        tried("its update failed", self._update, 1.0, 1.0, one_of_each | gradients | first)
        with model.context():
            if stacks and not self._treats_each_matrix_alone():
                self._view = self._unstacked_view(config)

        state = tried("its first state failed", self._initial_state, self.trainable)
        self.template = placed(jax.tree.map_with_path(self._stored_array, state), config.execution)
        arguments = self.trainable, self.trainable, state, 1.0, True, 1.0
        tried("its update failed", self.update, *arguments)

    def _treats_each_matrix_alone(self) -> bool:
        """Whether `vmap` gives what the transformation would, were each matrix its own array."""
        update = jax.jit(functools.partial(self._update, 1.0, 1.0))

        def try_each_stack(params: Params) -> None:
            arrays = self._arrays(params, params, self._initial_state(params))
            for name, stack in self._view.stacks.items():
                self._view.mapped(update, arrays, {name}, len(stack))

        try:
            program = str(jax.make_jaxpr(try_each_stack)(self.trainable))
        except ValueError:
            return False
        # Under vmap every layer would draw the same noise. A lone stack has no other to tell by.
        return "random_bits" not in program and len(self._view.template) > 1

    def _unstacked_view(self, config: Config) -> MatrixView:
        count = sum(map(math.prod, self._view.stacks.values()))
        if count > _MOST_ARRAYS:
            problem = (
                f"it joins matrices or draws noise, so it needs the model's {count:,} matrices as "
                f"separate arrays, and {_MOST_ARRAYS:,} is the limit. Clip with "
                "gradient_clipping_threshold instead, or if its rule is elementwise, "
                "set optax_stacked_layers=true"
            )
            raise plug_in_error(config, "optimizer", self._factory, problem)
        return MatrixView(self.trainable, self._model.layouts, unstack=True)

    def _transformation(self, rate: Any) -> Any:
        import optax

        return optax.with_extra_args_support(self._factory(jnp.float32(rate)))

    def _init(self, rate: Any, arrays: Arrays) -> Arrays:
        return _as_arrays(self._transformation(rate).init(nested(arrays)["params"]))

    def _update(self, rate: Any, loss: Any, arrays: Arrays) -> Arrays:
        trees, transformation = nested(arrays), self._transformation(rate)

        def restored(path: Any, fresh: Any) -> jax.Array:
            name = name_of(path)
            if _is_hyperparameter(name):  # optax.inject_hyperparams keeps the rate in its state
                return fresh
            if _is_key(fresh):
                return jax.random.wrap_key_data(arrays[name], dtype=fresh.dtype)
            return arrays[name]

        state = jax.tree.map_with_path(restored, {"optax": transformation.init(trees["params"])})
        changes, state = transformation.update(
            trees["gradients"], state["optax"], trees["params"], value=loss
        )
        return by_name({"changes": changes}) | _as_arrays(state)

    def _check_only_hyperparameters_hold_the_rate(self, arrays: Arrays) -> None:
        def others(rate: jax.Array) -> Arrays:
            return {n: x for n, x in self._init(rate, arrays).items() if not _is_hyperparameter(n)}

        # With out_axes=None, vmap refuses any result that depends on its argument.
        jax.vmap(others, out_axes=None)(jnp.ones(2))

    def _arrays(self, params: Params, gradients: Params, state: dict[str, Any]) -> Arrays:
        trees = {"params": self._view.split(params), "gradients": self._view.split(gradients)}
        return by_name(state | trees)

    def _initial_state(self, params: Params) -> dict[str, Any]:
        init = functools.partial(self._init, self._peak_rate)
        state = self._view.for_each_matrix(init, by_name({"params": self._view.split(params)}))
        return {"count": jnp.int32(0), **nested(state)}

    def _stored_array(self, path: Any, array: Any) -> jax.ShapeDtypeStruct:
        """Split like the parameter whose name ends its path, or else by its own shape."""
        parts = name_of(path).split("/")
        for start in range(len(parts)):
            param = self._view.template.get("/".join(parts[start:]))
            if param is not None and param.shape == array.shape:
                return param.update(dtype=array.dtype)
        return stored_array(self._model.mesh, (ANY,) * array.ndim, array.shape, array.dtype)

    def initial_state(self, params: Params) -> dict[str, Any]:
        with self._model.context():
            create = jax.jit(self._initial_state, out_shardings=shardings_of(self.template))
            return create(subset(params, self.trainable))

    def update(
        self,
        params: Params,
        gradients: Params,
        state: dict[str, Any],
        learning_rate: jax.Array,
        accepted: jax.Array | bool = True,
        loss: jax.Array | None = None,
    ) -> tuple[Params, dict[str, Any]]:
        """The next trainable parameters and state, or the same unless the update is `accepted`."""
        update = functools.partial(self._update, learning_rate, loss)
        results = nested(self._view.for_each_matrix(update, self._arrays(params, gradients, state)))
        rounded = StochasticRounding(state["count"])

        def changed(param: jax.Array, change: jax.Array) -> jax.Array:
            return rounded(jnp.float32(param) + change, param.dtype)

        def choose(new: jax.Array, old: jax.Array) -> jax.Array:
            return jnp.where(accepted, new.astype(old.dtype), old)

        new_params = jax.tree.map(changed, params, self._view.join(results.pop("changes")))
        new_state = {"count": state["count"] + 1, **results}
        return jax.tree.map(choose, (new_params, new_state), (params, state))


def _refuse_own_rules_keys(config: Config, factory: Any) -> None:
    if config.model.mup_base_emb_dim:
        problem = "mup_base_emb_dim can't scale its rates. Unset one of them"
        raise plug_in_error(config, "optimizer", factory, problem)
    values, defaults = config.values(), default_values()
    keys = [key for key in values if key.startswith(_OWN_RULES_KEYS) and config.is_chosen(key)]
    if ignored := [key for key in keys if values[key] != defaults[key]]:
        problem = "an Optax optimizer can't follow this. Give the setting to Optax instead"
        raise config.error(problem, *ignored)


def _is_hyperparameter(name: str) -> bool:
    return "hyperparams" in name.split("/")


def _as_arrays(optax_state: Any) -> Arrays:
    """Optax's tuples and random keys as numbers with names, which a checkpoint can hold."""
    leaves = jax.tree.leaves_with_path({"optax": optax_state})
    return {name_of(at): jax.random.key_data(x) if _is_key(x) else x for at, x in leaves}


def _is_key(array: Any) -> bool:
    return jnp.issubdtype(jnp.result_type(array), jax.dtypes.prng_key)


AnyOptimizer = Optimizer | OptaxOptimizer


def load_optimizer(
    config: Config, model: AnyModel, factory: Callable[..., Any] | None = None
) -> AnyOptimizer:
    """The given one, or else optimizer_factory's, or else opt_type's."""
    if factory is None and config.plugins.optimizer_factory:
        factory = plugins.load(config, "optimizer_factory", config.plugins.optimizer_factory)
    return Optimizer(config, model) if factory is None else OptaxOptimizer(config, model, factory)
