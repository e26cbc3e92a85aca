# For four nodes of eight 80 GB GPUs. Add --data_path.
model_name_or_path: meta-llama/Llama-3.1-70B
output_dir: ../../output/llama_70b/sft
zero_stage: 3
gradient_checkpointing: true
per_device_train_batch_size: 4
learning_rate: 5.0e-6
