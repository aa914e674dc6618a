# openai/gpt-oss-20b
tokenizer_path: openai/gpt-oss-20b
base_emb_dim: 2880
base_mlp_dim: 2880
base_num_decoder_layers: 24
base_num_query_heads: 64
base_num_kv_heads: 8
head_dim: 64
vocab_size: 201088
attention_bias: true
attention_output_bias: true
attention_sink: true
sliding_window_size: 128
sliding_window_pattern: LG
rope_type: yarn
rope_max_timescale: 150_000
rope_factor: 32
original_max_position_embeddings: 4096
rope_truncate: false
rope_attention_scaling: true
max_position_embeddings: 131072
mlp_activations: [quick_gelu, linear_plus_one]
mlp_activations_limit: 7.0
mlp_bias: true
num_experts: 32
num_experts_per_tok: 4
load_balance_loss_weight: 0.004  # transformers' default of 0.001, times 4 experts a token
