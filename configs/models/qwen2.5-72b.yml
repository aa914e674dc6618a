# Qwen/Qwen2.5-72B
base_config: qwen2.5-14b.yml
tokenizer_path: Qwen/Qwen2.5-72B
base_emb_dim: 8192
base_mlp_dim: 29568
base_num_decoder_layers: 80
base_num_query_heads: 64
