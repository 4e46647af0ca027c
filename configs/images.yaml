# Your own photos under a frozen ResNet-50: add --data.train FOLDER.
model:
  freeze: true
data:
  skip_unreadable: true
out: runs/images
