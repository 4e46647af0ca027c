# One small network on a frozen encoder for comparing heads: add --data.train FOLDER and --model.head NAME.
model:
  freeze: true
  head: sigmoid
  members: 1
  hidden: [256]
  epochs: 30
out: runs/heads_images
