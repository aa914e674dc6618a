# meta-llama/Llama-3.3-70B-Instruct
base_config: llama3.1-70b.yml
tokenizer_path: meta-llama/Llama-3.3-70B-Instruct
