# Qwen/Qwen3-14B
base_config: qwen3-8b.yml
tokenizer_path: Qwen/Qwen3-14B
base_emb_dim: 5120
base_mlp_dim: 17408
base_num_decoder_layers: 40
base_num_query_heads: 40
