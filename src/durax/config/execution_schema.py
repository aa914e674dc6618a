"""The keys that say how a step is computed: types, kernels, recomputation, batch and mesh."""

from typing import Annotated, Literal

from pydantic import Field

from durax.config.values import (
    OrEmpty,
    OrUnset,
    Positive,
    Section,
    Size,
    SizeOrAuto,
    Switch,
    synonyms,
)

FloatType = Literal["float32", "bfloat16", "float16"]
ShortTypeNames = synonyms(
    bf16="bfloat16", fp16="float16", f16="float16", fp32="float32", f32="float32"
)
AttentionKernel = Literal["autoselected", "dot_product", "blockwise", "splash", "cudnn", "triton"]
RematPolicy = Literal[
    "auto",
    "none",
    "minimal_with_context",
    "minimal",
    "save_dot_with_context_except_mlp",
    "save_dot_except_mlpwi",
    "save_dot_except_mlp",
    "save_qkv_proj",
    "save_out_proj",
    "qkv_proj_offloaded",
    "minimal_offloaded",
    "custom",
    "full",
]
Place = Literal["remat", "device", "offload"]
ACTIVATION_KEYS = """
    decoder_layer_input context query_proj key_proj value_proj qkv_proj out_proj mla_q mla_kv
    mlpwi mlpwi_0 mlpwi_1 mlpwo moe_mlpwi_0 moe_mlpwi_1 moe_mlpwo
""".split()
MESH_AXES = ("diloco", "data", "pipeline", "fsdp", "context", "expert", "tensor")


class ExecutionConfig(Section):
    dtype: Annotated[Literal["auto", FloatType], ShortTypeNames]
    weight_dtype: Annotated[FloatType, ShortTypeNames]
    grad_dtype: Annotated[FloatType, ShortTypeNames]
    quantization: Annotated[Literal["", "fp8", "int8"], OrEmpty, synonyms(false="", **{"0": ""})]
    matmul_precision: Literal["default", "high", "highest"]
    attention: Annotated[
        AttentionKernel,
        synonyms(flash="autoselected", cudnn_flash_te="cudnn", cudnn_flash_jax="cudnn"),
    ]
    remat_policy: Annotated[RematPolicy, synonyms(minimal_flash="minimal_with_context")]
    scan_layers: Annotated[bool | Literal["auto"], Field(union_mode="left_to_right")]
    per_device_batch_size: Positive
    global_batch_size: Annotated[Size | None, OrUnset]
    batch_devices: Annotated[Size | None, OrUnset]
    max_target_length: Size
    gradient_accumulation_steps: Size
    ici_data_parallelism: SizeOrAuto
    ici_fsdp_parallelism: SizeOrAuto
    ici_tensor_parallelism: SizeOrAuto
    ici_context_parallelism: SizeOrAuto
    ici_expert_parallelism: SizeOrAuto
    ici_pipeline_parallelism: SizeOrAuto
    ici_diloco_parallelism: SizeOrAuto
    dcn_data_parallelism: SizeOrAuto
    dcn_fsdp_parallelism: SizeOrAuto
    dcn_tensor_parallelism: SizeOrAuto
    dcn_context_parallelism: SizeOrAuto
    dcn_expert_parallelism: SizeOrAuto
    dcn_pipeline_parallelism: SizeOrAuto
    dcn_diloco_parallelism: SizeOrAuto
    num_pipeline_microbatches: SizeOrAuto
    num_layers_per_pipeline_stage: Size
    optimizer_memory_host_offload: Switch
    shard_optimizer_over_data: Switch
    decoder_layer_input: Literal["device", "offload"]
    context: Place
    query_proj: Place
    key_proj: Place
    value_proj: Place
    qkv_proj: Place
    out_proj: Place
    mlpwi: Place
    mlpwi_0: Place
    mlpwi_1: Place
    mlpwo: Place
    moe_mlpwi_0: Place
    moe_mlpwi_1: Place
    moe_mlpwo: Place
    mla_q: Place
    mla_kv: Place

    def parallelism(self, network: str) -> dict[str, int]:
        """The sizes asked of each mesh axis on the `ici` or the `dcn` network."""
        return {axis: getattr(self, f"{network}_{axis}_parallelism") for axis in MESH_AXES}

    def activations(self, place: Place) -> tuple[str, ...]:
        """The named activations that remat_policy=custom keeps in this place."""
        return tuple(key for key in ACTIVATION_KEYS if getattr(self, key) == place)
