# mistralai/Mixtral-8x22B-Instruct-v0.1
base_config: mixtral-8x7b.yml
tokenizer_path: mistralai/Mixtral-8x22B-Instruct-v0.1
base_emb_dim: 6144
base_mlp_dim: 16384
base_num_decoder_layers: 56
base_num_query_heads: 48
vocab_size: 32768
max_position_embeddings: 65536
load_balance_loss_weight: 0.002  # router_aux_loss_coef 0.001, times 2 experts a token
