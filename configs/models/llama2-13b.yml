# meta-llama/Llama-2-13b-hf
base_config: llama2-7b.yml
tokenizer_path: meta-llama/Llama-2-13b-hf
base_emb_dim: 5120
base_mlp_dim: 13824
base_num_decoder_layers: 40
base_num_query_heads: 40
base_num_kv_heads: 40
