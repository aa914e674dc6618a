# The text model of google/gemma-3-27b-pt
base_config: gemma3-4b.yml
tokenizer_path: google/gemma-3-27b-pt
base_emb_dim: 5376
base_mlp_dim: 21504
base_num_decoder_layers: 62
base_num_query_heads: 32
base_num_kv_heads: 16
head_dim: 128
query_pre_attn_scalar: 168
