# The recipe of docs/image-project.md, for your own photos: add --data.train FOLDER.
# The size and the steps suit a CPU. With a GPU, raise the two sizes to 224, and max_steps and T_max together.
data:
  batch_size: 32
model:
  backbone: timm/resnet18.a1_in1k
  backbone_options: {drop_path_rate: 0.05}
  freeze: false
  image_size: 112
  augment:
    class_path: torchvision.transforms.v2.Compose
    init_args:
      transforms:
        - class_path: torchvision.transforms.v2.RandomResizedCrop
          init_args: {size: 112, scale: [0.5, 1.0]}
        - class_path: torchvision.transforms.v2.RandomHorizontalFlip
        - class_path: torchvision.transforms.v2.RandAugment
          init_args: {num_ops: 2, magnitude: 5}
        - class_path: torchvision.transforms.v2.RandomErasing
          init_args: {p: 0.25}
  mixup: 0.2  # its alpha; every other batch gets CutMix
  label_smoothing: 0.1
  lr: 5.0e-3
  backbone_lr: 2.0e-3
  layer_decay: 0.8  # a layer's rate, as a share of the next one's
  weight_decay: 0.05
  lr_interval: step
  monitor: val_hmc_loss  # picks the saved weights, and stops a run that no longer gains
optimizer:
  class_path: torch.optim.AdamW
lr_scheduler:
  class_path: torch.optim.lr_scheduler.CosineAnnealingLR
  init_args: {T_max: 400}
trainer:
  max_steps: 400
out: runs/images_recipe
