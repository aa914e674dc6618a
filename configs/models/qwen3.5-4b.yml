# The text model of Qwen/Qwen3.5-4B
base_config: qwen3.5-9b.yml
tokenizer_path: Qwen/Qwen3.5-4B
base_emb_dim: 2560
base_mlp_dim: 9216
logits_via_embedding: true
normalize_embedding_logits: false
