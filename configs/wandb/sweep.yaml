# wandb sweep configs/wandb/sweep.yaml, then: wandb agent ENTITY/PROJECT/SWEEP_ID
program: train.py
command: ["${interpreter}", "${program}", --config, fast, data.validation=0.1, "${args}"]
method: random
run_cap: 20
metric: {name: val_accuracy, goal: maximize}
parameters:
  optimizer.lr: {distribution: log_uniform_values, min: 0.05, max: 0.5}
  label_smoothing: {values: [0, 0.1, 0.2]}
  batch_size: {values: [128, 256, 512]}
