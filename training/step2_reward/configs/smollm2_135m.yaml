# Follows step 1's recipe of the same name. Add --data_path.
model_name_or_path: ../../output/smollm2/sft
output_dir: ../../output/smollm2/reward
max_seq_len: 512
per_device_train_batch_size: 8
learning_rate: 3.0e-5
