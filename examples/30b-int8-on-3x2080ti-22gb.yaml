# Llama 30B in int8 on three 22 GB RTX 2080 Tis, where dtype auto means float16.
model_name_or_path: huggyllama/llama-30b
dataset_name: rows.json
quantization: int8
max_length: 512
max_memory: 21.5GiB
