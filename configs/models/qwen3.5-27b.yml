# The text model of Qwen/Qwen3.5-27B
base_config: qwen3.5-9b.yml
tokenizer_path: Qwen/Qwen3.5-27B
base_emb_dim: 5120
base_mlp_dim: 17408
base_num_decoder_layers: 64
base_num_query_heads: 24
gdn_num_value_heads: 48
