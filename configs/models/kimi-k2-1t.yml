# moonshotai/Kimi-K2-Base
base_config: deepseek3-671b.yml
tokenizer_path: moonshotai/Kimi-K2-Base
base_num_query_heads: 64
base_num_kv_heads: 64
vocab_size: 163840
rope_max_timescale: 50_000
rope_factor: 32
beta_fast: 1
max_position_embeddings: 131072
num_experts: 384
first_num_dense_layers: 1
routed_scaling_factor: 2.827
n_routing_groups: -1
topk_routing_group: -1
load_balance_loss_weight: 0.006  # DeepSeek-V3's 0.0001 for each of the 60 layers of experts
