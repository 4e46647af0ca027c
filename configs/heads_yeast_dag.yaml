# One network for comparing heads on yeast genes: add --model.head NAME.
data:
  dataset: eisen_GO
model:
  backbone: mlp
  members: 1
out: runs/heads_yeast_dag
