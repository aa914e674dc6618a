# allenai/Olmo-3-1025-7B as it was pretrained, before YaRN stretched its context
base_config: olmo2-7b.yml
tokenizer_path: allenai/Olmo-3-1025-7B
vocab_size: 100278
sliding_window_size: 4096
sliding_window_pattern: LLLG
max_position_embeddings: 8192
