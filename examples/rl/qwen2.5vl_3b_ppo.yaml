# PPO with a critic for Qwen2.5-VL-3B on Geometry3K, laid out for 8 devices of 64 GB. It has not run on real devices.
# From the repository's root:
#   python tools/data/geometry3k.py
#   bash examples/rl/run_dapo.sh examples/rl/qwen2.5vl_3b_ppo.yaml
model: configs/model/qwen2.5vl_3b.yaml

megatron_training:
  stage: ray_ppo
  data_path: data/geo3k/train.parquet
  val_data_path: data/geo3k/test.parquet
  global_batch_size: 256
  train_iters: 200
  save_interval: 20
  sequence_parallel: true

actor_config:
  load: Qwen/Qwen2.5-VL-3B-Instruct
  save: runs/qwen2.5vl_3b_ppo
  tensor_model_parallel_size: 2
  lr: 1e-6

critic_config:
  lr: 1e-5

rl_config:
  actor_resource:
    num_npus: 8
  n_samples_per_prompt: 2
  mini_batch_size: 64
  max_prompt_length: 1024
  min_pixels: 262144
  verifier_function: [geo3k]
  critic_warmup: 10

generate_config:
  max_num_seqs: 128
  gpu_memory_utilization: 0.7
  sampling_config:
    max_tokens: 2048
