# DAPO for Qwen3.5-35B-A3B on Geometry3K, laid out for 16 devices of 64 GB. It has not run on real devices.
# The planner chooses the token budgets and the offloads from the devices' memory.
# From the repository's root:
#   python tools/data/geometry3k.py
#   bash examples/rl/run_dapo.sh examples/rl/qwen3.5_35b_a3b.yaml
model: configs/model/qwen3.5_35b_a3b.yaml

megatron_training:
  data_path: data/geo3k/train.parquet
  val_data_path: data/geo3k/test.parquet
  global_batch_size: 128
  train_iters: 200
  eval_interval: 10
  save_interval: 20
  sequence_parallel: true
  chat_template_kwargs: {enable_thinking: true}   # the smaller models' default is false

actor_config:
  load: Qwen/Qwen3.5-35B-A3B
  save: runs/qwen3.5_35b_a3b
  tensor_model_parallel_size: 4
  expert_model_parallel_size: 16
  recompute_granularity: full
  routing_replay: engine
  lr: 1e-6
  lr_warmup_fraction: 0.02

rl_config:
  actor_resource:
    num_npus: 16
  n_samples_per_prompt: 8
  mini_batch_size: 32
  max_prompt_length: 1024
  min_pixels: 262144   # 512 x 512: the diagrams' labels are small
  verifier_function: [geo3k]
  # geo3k gives 0.1 for the format. A group that differs by no more than that has no answer to learn from.
  filter_groups_min_spread: 0.5
  filter_groups_max_batches: 10
  overlong_buffer_enable: true
  overlong_buffer: 2048
  use_tensorboard: true

generate_config:
  infer_tensor_parallel_size: 4
  infer_expert_parallel_size: 4
  max_num_seqs: 128
  gpu_memory_utilization: 0.7
  sampling_config:
    max_tokens: 8192
