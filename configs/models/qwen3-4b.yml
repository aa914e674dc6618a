# Qwen/Qwen3-4B
base_config: qwen3-8b.yml
tokenizer_path: Qwen/Qwen3-4B
base_emb_dim: 2560
base_mlp_dim: 9728
logits_via_embedding: true
normalize_embedding_logits: false
