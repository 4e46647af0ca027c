# Your own photos with a fine-tuned ResNet-18: add --data.train FOLDER.
# The size and epochs suit a CPU. With a GPU, try --model.image_size 224 --model.epochs 20.
model:
  backbone: timm/resnet18.a1_in1k
  freeze: false
  image_size: 112
  epochs: 4
  backbone_lr: 1.0e-3
  lr: 5.0e-3
out: runs/images_finetune
