# HuggingFaceTB/SmolLM2-360M
base_config: smollm2-135m.yml
tokenizer_path: HuggingFaceTB/SmolLM2-360M
base_emb_dim: 960
base_mlp_dim: 2560
base_num_decoder_layers: 32
base_num_query_heads: 15
base_num_kv_heads: 5
