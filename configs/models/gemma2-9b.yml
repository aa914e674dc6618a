# google/gemma-2-9b
base_config: gemma2-2b.yml
tokenizer_path: google/gemma-2-9b
base_emb_dim: 3584
base_mlp_dim: 14336
base_num_decoder_layers: 42
base_num_query_heads: 16
base_num_kv_heads: 8
