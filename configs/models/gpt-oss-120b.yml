# openai/gpt-oss-120b
base_config: gpt-oss-20b.yml
tokenizer_path: openai/gpt-oss-120b
base_num_decoder_layers: 36
num_experts: 128
