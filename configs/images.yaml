# Your own photos under the default encoder, frozen: add --data.train FOLDER.
model:
  freeze: true
data:
  skip_unreadable: true
out: runs/images
