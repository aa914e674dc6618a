# meta-llama/Llama-2-70b-hf
base_config: llama2-7b.yml
tokenizer_path: meta-llama/Llama-2-70b-hf
base_emb_dim: 8192
base_mlp_dim: 28672
base_num_decoder_layers: 80
base_num_query_heads: 64
base_num_kv_heads: 8
