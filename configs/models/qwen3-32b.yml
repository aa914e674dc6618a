# Qwen/Qwen3-32B
base_config: qwen3-8b.yml
tokenizer_path: Qwen/Qwen3-32B
base_emb_dim: 5120
base_mlp_dim: 25600
base_num_decoder_layers: 64
base_num_query_heads: 64
