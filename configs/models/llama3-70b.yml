# meta-llama/Meta-Llama-3-70B
base_config: llama3-8b.yml
tokenizer_path: meta-llama/Meta-Llama-3-70B
base_emb_dim: 8192
base_mlp_dim: 28672
base_num_decoder_layers: 80
base_num_query_heads: 64
