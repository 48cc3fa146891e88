# The doctor's cycle. The command sets the folder, the ranks and the batch size.
megatron_training:
  data_path: ${actor_config.save}/images.parquet
  use_fused_rmsnorm: true
  use_fused_swiglu: true
  use_fused_rotary_pos_emb: true

actor_config:
  load: ${actor_config.save}/model
  micro_batch_size: 8
  lr: 1e-3

rl_config:
  n_samples_per_prompt: 2
  max_prompt_length: 64
  worker_timeout: 600
  # The default is for real models, whose rounding errors are far larger.
  logprob_gap_limit: 0.03

generate_config:
  max_num_seqs: 8
  gpu_memory_utilization: 0.5
  sampling_config:
    max_tokens: 4
    # Not 1, so that log-probs from before the temperature show as a mismatch.
    temperature: 0.7
