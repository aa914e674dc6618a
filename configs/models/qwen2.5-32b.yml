# Qwen/Qwen2.5-32B
base_config: qwen2.5-14b.yml
tokenizer_path: Qwen/Qwen2.5-32B
base_mlp_dim: 27648
base_num_decoder_layers: 64
