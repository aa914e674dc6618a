# deepseek-ai/DeepSeek-V3, without its layer of multi-token prediction (mtp_num_layers: 1)
base_config: deepseek2-16b.yml
tokenizer_path: deepseek-ai/DeepSeek-V3
base_emb_dim: 7168
base_mlp_dim: 18432
base_num_decoder_layers: 61
base_num_query_heads: 128
base_num_kv_heads: 128
vocab_size: 129280
q_lora_rank: 1536
mscale: 1.0
num_experts: 256
num_experts_per_tok: 8
base_moe_mlp_dim: 2048
first_num_dense_layers: 3
shared_experts: 1
normalize_expert_weights: true
routed_score_func: sigmoid
routed_scaling_factor: 2.5
routed_bias: true
routed_bias_update_rate: 0.001
n_routing_groups: 8
topk_routing_group: 4
load_balance_loss_weight: 0.0058  # DeepSeek adds 0.0001 for each of the 58 layers of experts
