# Qwen/Qwen3-30B-A3B
base_config: qwen3-8b.yml
tokenizer_path: Qwen/Qwen3-30B-A3B
base_emb_dim: 2048
base_num_decoder_layers: 48
base_num_kv_heads: 4
num_experts: 128
num_experts_per_tok: 8
base_moe_mlp_dim: 768
load_balance_loss_weight: 0.008  # router_aux_loss_coef 0.001, times 8 experts a token
