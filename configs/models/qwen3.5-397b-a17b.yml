# The text model of Qwen/Qwen3.5-397B-A17B
base_config: qwen3.5-122b-a10b.yml
tokenizer_path: Qwen/Qwen3.5-397B-A17B
base_emb_dim: 4096
base_num_decoder_layers: 60
num_experts: 512
num_experts_per_tok: 10
load_balance_loss_weight: 0.01  # router_aux_loss_coef 0.001, times 10 experts a token
