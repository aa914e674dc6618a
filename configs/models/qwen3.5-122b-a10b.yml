# The text model of Qwen/Qwen3.5-122B-A10B
base_config: qwen3.5-35b-a3b.yml
tokenizer_path: Qwen/Qwen3.5-122B-A10B
base_emb_dim: 3072
base_mlp_dim: 1024
base_num_decoder_layers: 48
base_num_query_heads: 32
gdn_num_value_heads: 64
base_moe_mlp_dim: 1024
