# Qwen/Qwen3-14B-Base
base_config: qwen3-14b.yml
tokenizer_path: Qwen/Qwen3-14B-Base
max_position_embeddings: 32768
