# The text model of google/gemma-4-26B-A4B
base_config: gemma4-31b.yml
tokenizer_path: google/gemma-4-26B-A4B
base_emb_dim: 2816
base_mlp_dim: 2112
base_num_decoder_layers: 30
base_num_query_heads: 16
base_num_kv_heads: 8
global_num_kv_heads: 2
num_experts: 128
num_experts_per_tok: 8
base_moe_mlp_dim: 704
shared_experts: 1
separate_expert_norms: true
use_per_expert_scale: true
load_balance_loss_weight: 0.001  # as in MaxText; the published config.json has none
