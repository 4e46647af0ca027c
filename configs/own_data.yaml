# Your own DataModule, backbone, callbacks and logger. Run it from the top of the repository.
seed_everything: 0
data:
  class_path: examples.digits.Digits
  init_args:
    batch_size: 64
model:
  backbone:
    class_path: examples.digits.SmallCNN
    init_args:
      channels: 16
  exclusive: true
  lr: 3.0e-3
trainer:
  max_epochs: 30
  logger:
    class_path: CSVLogger
    init_args:
      save_dir: runs/digits_logs
  callbacks:
    - class_path: EarlyStopping
      init_args:
        monitor: val_loss
        patience: 4
    - class_path: ModelCheckpoint
      init_args:
        monitor: val_hmc_loss
        dirpath: runs/digits_checkpoints
        filename: best
out: runs/digits
