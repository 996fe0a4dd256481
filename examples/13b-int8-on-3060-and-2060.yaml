# A 13B model in int8 on a 12 GB card beside a 6 GB one. Some layers wait in host memory.
model_name_or_path: meta-llama/Llama-2-13b-hf
dataset_name: rows.json
quantization: int8
optim: adamw_8bit
