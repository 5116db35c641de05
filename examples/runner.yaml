# The settings of runner.py. docs/runner.md explains each key.
model_dir: runs/spirals
max_steps: 300
checkpoint_steps: 100
keep_checkpoints: 2
eval_frequency: 100
log_steps: 50
grad_accum_steps: 2
max_gradient_norm: 1.0

# Any flag of accelerate may be here too.
num_processes: 1
sparsity:
  algorithm: rigl
  sparsity: 0.5
  update: {freq: 25, stop: 200}
