# A pretrained model learns to count circles, on two CPU cores. From the repository's root:
#   python tools/data/circles.py
#   bash examples/rl/run_dapo.sh examples/rl/smolvlm_counting.yaml
megatron_training:
  data_path: data/circles/train.parquet
  val_data_path: data/circles/val.parquet
  # Many CPUs only emulate bf16.
  bf16: false
  global_batch_size: 8
  train_iters: 12
  eval_interval: 4
  save_interval: 12
  keep_last_checkpoints: 1
  keep_best_checkpoint: false
  seed: 1234

actor_config:
  load: HuggingFaceTB/SmolVLM-256M-Instruct
  save: runs/smolvlm_counting
  micro_batch_size: 8
  lr: 1e-5

rl_config:
  n_samples_per_prompt: 8
  mini_batch_size: 4
  max_prompt_length: 96
  # The model answers " 4." whatever is asked, so its first number is scored and format earns nothing.
  verifier_function: [first_number]

generate_config:
  sampling_config:
    max_tokens: 8
    seed: 1234
