# The text model of google/gemma-3-12b-pt
base_config: gemma3-4b.yml
tokenizer_path: google/gemma-3-12b-pt
base_emb_dim: 3840
base_mlp_dim: 15360
base_num_decoder_layers: 48
base_num_query_heads: 16
base_num_kv_heads: 8
