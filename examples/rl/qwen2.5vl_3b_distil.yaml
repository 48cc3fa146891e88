# Qwen2.5-VL-3B learns from the 32B model on Geometry3K's prompts, on 8 devices of 64 GB. It has not run on real devices.
# From the repository's root:
#   python tools/data/geometry3k.py
#   bash examples/rl/run_dapo.sh examples/rl/qwen2.5vl_3b_distil.yaml
model: configs/model/qwen2.5vl_3b.yaml

megatron_training:
  data_path: data/geo3k/train.parquet
  val_data_path: data/geo3k/test.parquet
  global_batch_size: 128
  train_iters: 200
  save_interval: 20
  sequence_parallel: true

actor_config:
  load: Qwen/Qwen2.5-VL-3B-Instruct
  save: runs/qwen2.5vl_3b_distil
  tensor_model_parallel_size: 2   # the teacher is split in the same way
  lr: 1e-6

distillation_config:
  load: Qwen/Qwen2.5-VL-32B-Instruct
  use_task_rewards: false
  loss_mode: k1
  use_policy_gradient: true
  loss_max_clamp: 10

rl_config:
  actor_resource:
    num_npus: 8
  n_samples_per_prompt: 4
  max_prompt_length: 1024
  min_pixels: 262144
  verifier_function: [geo3k]   # for validation and the metrics only

generate_config:
  max_num_seqs: 128
  gpu_memory_utilization: 0.7
  sampling_config:
    max_tokens: 2048
