# meta-llama/Llama-3.2-3B
base_config: llama3.2-1b.yml
tokenizer_path: meta-llama/Llama-3.2-3B
base_emb_dim: 3072
base_num_decoder_layers: 28
base_num_query_heads: 24
head_dim: 128
