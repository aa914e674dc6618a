# Qwen/Qwen3-Next-80B-A3B-Instruct, without its layer of multi-token prediction (mtp_num_layers: 1)
tokenizer_path: Qwen/Qwen3-Next-80B-A3B-Instruct
base_emb_dim: 2048
base_mlp_dim: 5120
base_num_decoder_layers: 48
base_num_query_heads: 16
base_num_kv_heads: 2
head_dim: 256
vocab_size: 151936
normalization_layer_epsilon: 1e-6
normalization_unit_offset: true
use_qk_norm: true
attention_output_gate: true
rope_max_timescale: 10_000_000
partial_rotary_factor: 0.25
max_position_embeddings: 262144
mixer_pattern: DDDA
gdn_num_key_heads: 16
gdn_num_value_heads: 32
gdn_key_head_dim: 128
gdn_value_head_dim: 128
num_experts: 512
num_experts_per_tok: 10
base_moe_mlp_dim: 512
shared_experts: 1
shared_expert_gate: true
load_balance_loss_weight: 0.01  # router_aux_loss_coef 0.001, times 10 experts a token
