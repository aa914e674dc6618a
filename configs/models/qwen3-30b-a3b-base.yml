# Qwen/Qwen3-30B-A3B-Base
base_config: qwen3-30b-a3b.yml
tokenizer_path: Qwen/Qwen3-30B-A3B-Base
max_position_embeddings: 32768
