# Qwen/Qwen3-4B-Base
base_config: qwen3-4b.yml
tokenizer_path: Qwen/Qwen3-4B-Base
max_position_embeddings: 32768
