# DPO on all the pairs that step 1 left. Add --data_path.
model_name_or_path: ../../output/sft
output_dir: ../../output/dpo
data_split: 2,8,0
gradient_accumulation_steps: 2
beta: 0.1
