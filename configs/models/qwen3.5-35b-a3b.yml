# The text model of Qwen/Qwen3.5-35B-A3B
base_config: qwen3.5-9b.yml
tokenizer_path: Qwen/Qwen3.5-35B-A3B
base_emb_dim: 2048
base_mlp_dim: 512
base_num_decoder_layers: 40
base_num_kv_heads: 2
num_experts: 256
num_experts_per_tok: 8
base_moe_mlp_dim: 512
shared_experts: 1
shared_expert_gate: true
load_balance_loss_weight: 0.008  # router_aux_loss_coef 0.001, times 8 experts a token
