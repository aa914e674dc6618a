# meta-llama/Llama-3.1-405B as it was pretrained, before its context was stretched
base_config: llama3.1-405b.yml
tokenizer_path: meta-llama/Llama-3.1-405B
rope_type: default
max_position_embeddings: 8192
