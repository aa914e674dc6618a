# The text model of google/gemma-3-4b-pt
base_config: gemma3-1b.yml
tokenizer_path: google/gemma-3-4b-pt
base_emb_dim: 2560
base_mlp_dim: 10240
base_num_decoder_layers: 34
base_num_query_heads: 8
base_num_kv_heads: 4
vocab_size: 262208
sliding_window_size: 1024
rope_linear_scaling_factor: 8.0
max_position_embeddings: 131072
