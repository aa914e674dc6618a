# mistralai/Mixtral-8x7B-v0.1
tokenizer_path: mistralai/Mixtral-8x7B-v0.1
base_emb_dim: 4096
base_mlp_dim: 14336
base_num_decoder_layers: 32
base_num_query_heads: 32
base_num_kv_heads: 8
head_dim: 128
vocab_size: 32000
rope_max_timescale: 1_000_000
max_position_embeddings: 32768
num_experts: 8
num_experts_per_tok: 2
load_balance_loss_weight: 0.04  # router_aux_loss_coef 0.02, times 2 experts a token
