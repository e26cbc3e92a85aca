# Teaches distilgpt2 to continue film reviews positively. Follows step 2's recipe of the same name: see docs/learning.md.
# reward/mean should be near 3 by step 30. By step 80, eval/judge should go from about 0.46 to 0.89, at an eval/kl of 5.
actor_model_name_or_path: distilbert/distilgpt2
reward_model_name_or_path: ../../output/sentiment/reward
data_path: ../../output/sentiment/data/prompts.jsonl
eval_data_path: ../../output/sentiment/data/prompts_held_out.jsonl
eval_reward_fn: ../../benchmarks/learning.py:positive
output_dir: ../../output/sentiment/rlhf
max_answer_seq_len: 20
max_steps: 80
actor_learning_rate: 3.0e-5
critic_learning_rate: 3.0e-5
kl_coef: 0.1
reward_clip: 1.5  # so that no KL is spent on making a positive answer more positive
