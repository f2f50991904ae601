# python examples/from_yaml.py examples/digits.yaml optim.optimizer.lr=1e-2 fit.run_dir=runs/faster
model:
  width: 128
  dropout: 0.1
optim:
  optimizer:
    type: AdamW
    lr: 0.003
    exclude_bias_norm: true
  scheduler:
    type: CosineAnnealingLR
    warmup: 0.05
data:
  batch_size: 64
fit:
  run_dir: runs/yaml
  seed: 0
  max_epochs: 20
  monitor: val_loss
  patience: 5
  gradient_clip_val: 1.0
  devices: 1
