# Llama 3 70B on two RTX 3090s. The planner offloads about 8 GiB to the host.
model_name_or_path: meta-llama/Meta-Llama-3-70B-Instruct
dataset_name: rows.json
max_length: 2048
batch_size: 16
