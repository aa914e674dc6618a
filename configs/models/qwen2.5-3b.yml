# Qwen/Qwen2.5-3B
base_config: qwen2.5-0.5b.yml
tokenizer_path: Qwen/Qwen2.5-3B
base_emb_dim: 2048
base_mlp_dim: 11008
base_num_decoder_layers: 36
base_num_query_heads: 16
head_dim: 128
