# One network for comparing heads on yeast genes: add --model.head NAME.
data:
  dataset: eisen_FUN
model:
  backbone: mlp
  members: 1
out: runs/heads_yeast_tree
