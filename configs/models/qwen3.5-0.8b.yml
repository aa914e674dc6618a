# The text model of Qwen/Qwen3.5-0.8B
base_config: qwen3.5-2b.yml
tokenizer_path: Qwen/Qwen3.5-0.8B
base_emb_dim: 1024
base_mlp_dim: 3584
