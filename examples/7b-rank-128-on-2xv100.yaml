# A 7B model with a wide adapter on two 16 GB V100s, split by hand.
model_name_or_path: meta-llama/Llama-2-7b-hf
dataset_name: rows.json
lora_r: 128
lora_dropout: 0.05
partition: 19,13
