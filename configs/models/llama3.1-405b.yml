# meta-llama/Llama-3.1-405B
base_config: llama3.1-8b.yml
tokenizer_path: meta-llama/Llama-3.1-405B
base_emb_dim: 16384
base_mlp_dim: 53248
base_num_decoder_layers: 126
base_num_query_heads: 128
