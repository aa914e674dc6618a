# allenai/OLMo-2-0425-1B
base_config: olmo2-7b.yml
tokenizer_path: allenai/OLMo-2-0425-1B
base_emb_dim: 2048
base_mlp_dim: 8192
base_num_decoder_layers: 16
base_num_query_heads: 16
base_num_kv_heads: 16
