# Qwen/Qwen3-8B-Base
base_config: qwen3-8b.yml
tokenizer_path: Qwen/Qwen3-8B-Base
max_position_embeddings: 32768
