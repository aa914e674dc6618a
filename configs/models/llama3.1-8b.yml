# meta-llama/Llama-3.1-8B
base_config: llama3-8b.yml
tokenizer_path: meta-llama/Llama-3.1-8B
rope_type: llama3.1
max_position_embeddings: 131072
