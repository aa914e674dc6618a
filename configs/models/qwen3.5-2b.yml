# The text model of Qwen/Qwen3.5-2B
base_config: qwen3.5-4b.yml
tokenizer_path: Qwen/Qwen3.5-2B
base_emb_dim: 2048
base_mlp_dim: 6144
base_num_decoder_layers: 24
base_num_query_heads: 8
base_num_kv_heads: 2
gdn_num_value_heads: 16
