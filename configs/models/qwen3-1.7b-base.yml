# Qwen/Qwen3-1.7B-Base
base_config: qwen3-1.7b.yml
tokenizer_path: Qwen/Qwen3-1.7B-Base
max_position_embeddings: 32768
