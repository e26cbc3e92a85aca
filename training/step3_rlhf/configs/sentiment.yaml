# Teaches distilgpt2 to continue film reviews positively. Follows step 2's recipe of the same name: see docs/learning.md.
# reward/mean should rise by about 5 in 30 steps, and eval/judge from 0.5 to over 0.9 in 80, at an eval/kl of 5 to 8.
actor_model_name_or_path: distilbert/distilgpt2
reward_model_name_or_path: ../../output/sentiment/reward
data_path: ../../output/sentiment/data/prompts.jsonl
eval_data_path: ../../output/sentiment/data/prompts_held_out.jsonl
eval_reward_fn: ../../benchmarks/learning.py:positive
output_dir: ../../output/sentiment/rlhf
max_answer_seq_len: 20
max_steps: 80
actor_lora_dim: 8
critic_lora_dim: 8
actor_learning_rate: 3.0e-4
critic_learning_rate: 5.0e-4
adam_beta1: 0.5  # in so short a run, the usual momentum carries the KL to twice its final value
gae_lambda: 0.7
kl_coef: 0.035
reward_clip: 1.3  # so that no KL is spent on making a positive answer more positive
