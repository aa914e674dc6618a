# allenai/OLMo-2-0325-32B
base_config: olmo2-7b.yml
tokenizer_path: allenai/OLMo-2-0325-32B
base_emb_dim: 5120
base_mlp_dim: 27648
base_num_decoder_layers: 64
base_num_query_heads: 40
base_num_kv_heads: 8
