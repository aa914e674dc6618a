# Qwen/Qwen3-1.7B
base_config: qwen3-0.6b.yml
tokenizer_path: Qwen/Qwen3-1.7B
base_emb_dim: 2048
base_mlp_dim: 6144
