"""Any Flax NNX module that gives logits, with the methods of our own model."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from durax import plugins
from durax.config import Config
from durax.data.batch import Batch, has_loss
from durax.errors import ConfigError, DuraxError
from durax.kernels.token_loss import Logits
from durax.model.execution import Execution
from durax.model.model import LogitsLoss, Model
from durax.model.params import Params, by_name, nested
from durax.model.user_modules import build_module
from durax.parallel.mesh import batch_shape
from durax.parallel.sharding import constrain, shardings_of, stored_array

logger = logging.getLogger(__name__)


class UserModel:
    """Call its methods under `context()`. Constructing it allocates nothing.

    `params` holds every variable of the module but its random streams, which follow from the step.
    """

    expert_layers: Sequence[int] = ()

    def __init__(
        self,
        config: Config,
        mesh: Mesh,
        factory: Callable[..., Any],
        execution: Execution | None = None,
    ) -> None:
        self.config, self.mesh = config.model, mesh
        self._whole_config, self._factory = config, factory
        _check_settings(config, mesh, factory)
        self.execution = execution or Execution.choose(config, mesh)

        problem = "it should take (config, rngs) and give a Flax NNX module"
        with refusing(config, "model", factory, problem):
            arrays = jax.eval_shape(self._study)
        self.template = jax.tree.map(
            lambda array, layout: stored_array(mesh, layout.axes, array.shape, array.dtype),
            arrays,
            self.layouts,
        )
        leaves = zip(*map(jax.tree.leaves, (arrays, self.layouts)), strict=True)
        self.parameter_count = sum(a.size for a, layout in leaves if layout.kind != "buffer")
        if not self.parameter_count:
            raise plug_in_error(config, "model", factory, "the module has no nnx.Param to train")
        self._check_logits()

    def _build(self, seed: Any) -> nnx.Module:
        return build_module(self._whole_config, self._factory, seed, self.config.vocab_size)

    def _study(self) -> Params:
        module = self._build(0)
        self.layouts = nested({name: v.role for name, v in _variables(module).items()})
        return self._arrays(module)

    def _arrays(self, module: nnx.Module) -> Params:
        def stored(variable: nnx.Variable) -> jax.Array:
            array = jnp.asarray(variable.get_value())
            if isinstance(variable, nnx.Param):
                return array.astype(self._whole_config.execution.weight_dtype)
            # A checkpoint takes no infinity, and a mask works as well with the largest number.
            return jnp.nan_to_num(array)

        return nested({name: stored(variable) for name, variable in _variables(module).items()})

    def _check_logits(self) -> None:
        config, (_, rows, length) = self._whole_config, batch_shape(self._whole_config, self.mesh)
        tokens = jax.ShapeDtypeStruct((rows, length), jnp.int32)
        wanted = rows, length, self.config.vocab_size
        problem = (
            f"its module should take (tokens, positions, segment_ids) and give {wanted} logits"
        )
        with refusing(config, "model", self._factory, problem), self.context():
            for key in (jax.eval_shape(jax.random.key, 0), None):
                logits, _ = jax.eval_shape(self._call, self.template, Batch(*[tokens] * 4), key)
                if (found := getattr(logits, "shape", type(logits).__name__)) != wanted:
                    raise ValueError(f"it gave {found}")
                if not jnp.issubdtype(logits.dtype, jnp.floating):
                    raise ValueError(f"it gave {logits.dtype}")

    def check_dtype(self) -> None:
        """Only the module can compute in 16 bits, and it has to if the user asks for that."""
        config, dtype = self._whole_config, self.execution.dtype
        if config.execution.dtype not in ("bfloat16", "float16") or not config.is_chosen("dtype"):
            return
        tokens = jax.ShapeDtypeStruct(batch_shape(config, self.mesh)[1:3], jnp.int32)
        with self.context():
            program = jax.jit(self.logits).lower(self.template, tokens).as_text()
        if {"bfloat16": "xbf16>", "float16": "xf16>"}[dtype.name] not in program:
            problem = "your module doesn't compute in this type. Give it to the module's layers"
            raise config.error(f"{problem} as their `dtype`, or set dtype=auto", "dtype")

    @contextlib.contextmanager
    def context(self) -> Iterator[None]:
        """The mesh and the precision under which to trace the methods below."""
        precision = self._whole_config.execution.matmul_precision
        with jax.set_mesh(self.mesh), jax.default_matmul_precision(precision):
            yield

    def init(self, seed: int) -> Params:
        """The module's first variables, each created where it will rest."""
        create = jax.jit(
            lambda seed: self._arrays(self._build(seed)), out_shardings=shardings_of(self.template)
        )
        return create(np.uint32(seed))

    def _call(self, params: Params, batch: Batch, key: jax.Array | None) -> tuple[Any, Params]:
        """The module's result, in training if there is a key, and the buffers that it wrote."""
        # Built in the program, so that its bare arrays are too. Its random weights compile away.
        module = self._build(np.uint32(self._whole_config.run.init_weights_seed))
        given, variables = by_name(params), _variables(module)
        for name, variable in variables.items():
            variable.set_value(given[name])
        if key is None:
            module.eval()
        else:
            module.train()
            _reseed(module, key)
        logits = module(batch.inputs, batch.positions, batch.segment_ids)
        buffers = {n: v.get_value() for n, v in variables.items() if v.role.kind == "buffer"}
        return logits, nested({n: value for n, value in buffers.items() if value is not given[n]})

    def _logits(self, params: Params, batch: Batch, key: Any = None) -> tuple[jax.Array, Params]:
        logits, written = self._call(params, batch, key)
        return constrain(jnp.float32(logits), "batch", "length"), written

    def loss(
        self,
        params: Params,
        batch: Batch,
        token_weight: jax.Array | float = 1.0,
        z_loss: float = 0.0,
        dropout_keys: jax.Array | None = None,
        health: bool = False,
        target_share: jax.Array | float = 1.0,
        logits_loss: LogitsLoss | None = None,
    ) -> tuple[jax.Array, dict[str, Any]]:
        """The objective, in which each target counts `token_weight`, and unweighted sums."""
        key = None if dropout_keys is None else dropout_keys[0]
        logits, written = self._logits(params, batch, key)
        sums: dict[str, Any]
        if logits_loss:
            objective, sums = logits_loss(Logits(logits, None, logits.shape[-1]), token_weight)
        else:
            sums = _cross_entropy(logits, batch, z_loss)
            objective = token_weight * (sums["lm_loss"] + sums["z_loss"])
        if written:
            sums |= {"written": jax.tree.map(jnp.float32, written), "calls": jnp.float32(1)}
        return objective, sums

    def factored_logits(self, params: Params, batch: Batch) -> Logits:
        """The module has multiplied them out itself."""
        return Logits(self._logits(params, batch)[0], None, self.config.vocab_size)

    def update_buffers(self, params: Params, sums: dict[str, Any]) -> Params:
        """Each buffer that the module writes, such as BatchNorm's: its mean over microbatches."""
        named = by_name(params)
        for name, total in by_name(sums.get("written", {})).items():
            named[name] = (total / sums["calls"]).astype(named[name].dtype)
        return nested(named)

    def token_scores(self, params: Params, batch: Batch) -> tuple[jax.Array, jax.Array]:
        """Each target's log-probability and whether it is the likeliest; 0 where it has no loss."""
        logits, counts = self._logits(params, batch)[0], has_loss(batch)
        log_probability = jnp.where(counts, _at_targets(jax.nn.log_softmax(logits), batch), 0)
        return log_probability, counts & (logits.argmax(-1) == batch.targets)

    def logits(self, params: Params, tokens: jax.Array) -> jax.Array:
        """`[batch, length]` to `[batch, length, vocab]`, with one document a row."""
        positions = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
        batch = Batch(tokens, tokens, jnp.ones_like(positions), positions)
        return jnp.float32(self._call(params, batch, None)[0])

    def init_cache(self, rows: int, length: int) -> None:
        """The module has no cache that we know of, so sampling calls `logits`."""

    def flops_per_token(self, length: int) -> float:
        """The usual estimate, since nothing says what the module does with its parameters."""
        return 6.0 * self.parameter_count

    def layer_indices(self, name: str) -> Sequence[int] | None:
        """A parameter's layer is its place in the outermost list that holds it."""
        return next(([int(part)] for part in name.split("/") if part.isdigit()), None)


def _check_settings(config: Config, mesh: Mesh, factory: Any) -> None:
    """Some settings act inside Durax's own layers, which a user's module replaces."""
    keys = "mup_base_emb_dim", "quantization", "mtp_num_layers", "use_qk_clip"
    features = [key for key in keys if getattr(config, key)]
    if mesh.shape["pipeline"] > 1:
        features.append("pipeline parallelism")
    if features:
        raise plug_in_error(config, "model", factory, f"{features[0]} needs Durax's own decoder")
    if config.execution.remat_policy != "auto":
        logger.warning("remat_policy: no effect on your module. Use nnx.remat in it")


def _variables(module: nnx.Module) -> dict[str, Any]:
    """All but the random streams, by names such as `blocks/0/norm/scale`."""
    return {
        "/".join(map(str, path)): node
        for path, node in nnx.iter_graph(module)
        if isinstance(node, nnx.Variable) and not isinstance(node, nnx.RngState)
    }


def _reseed(module: nnx.Module, key: jax.Array) -> None:
    streams = [node for _, node in nnx.iter_graph(module) if isinstance(node, nnx.RngKey)]
    for number, stream in enumerate(streams):
        stream.set_value(jax.random.split(jax.random.fold_in(key, number), stream.shape))


def _cross_entropy(logits: jax.Array, batch: Batch, z_loss: float) -> dict[str, jax.Array]:
    log_total, counts = jax.nn.logsumexp(logits, -1), has_loss(batch)
    terms = {
        "lm_loss": log_total - _at_targets(logits, batch),
        "z_loss": z_loss * jnp.square(log_total),
    }
    sums = {name: jnp.where(counts, term, 0).sum() for name, term in terms.items()}
    return sums | {"row_losses": jnp.where(counts, terms["lm_loss"], 0).sum(-1)}


def _at_targets(scores: jax.Array, batch: Batch) -> jax.Array:
    return jnp.take_along_axis(scores, batch.targets[..., None], -1, mode="clip")[..., 0]


def plug_in_error(config: Config, what: str, factory: Any, problem: str) -> ConfigError:
    """Names the key that a plug-in, such as the `model`, came from, or else its argument."""
    if getattr(config, f"{what}_factory"):
        return config.error(problem, f"{what}_factory")
    name = getattr(factory, "__name__", type(factory).__name__)
    return ConfigError(f"{what}={name} (as {what}_factory): {problem}")


@contextlib.contextmanager
def refusing(config: Config, what: str, factory: Any, problem: str) -> Iterator[None]:
    """A failure in the user's code, while it is first tried, is a mistake in the config."""
    try:
        yield
    except DuraxError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise plug_in_error(config, what, factory, f"{problem} ({cause})") from error


AnyModel = Model | UserModel


def load_model(
    config: Config,
    mesh: Mesh,
    factory: Callable[..., Any] | None = None,
    execution: Execution | None = None,
) -> AnyModel:
    """The given one, or else model_factory's, or else our own decoder."""
    if factory is None and config.plugins.model_factory:
        factory = plugins.load(config, "model_factory", config.plugins.model_factory)
    if factory is not None:
        return UserModel(config, mesh, factory, execution)
    return Model(config, mesh, execution)
