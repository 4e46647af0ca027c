# One network on n-grams for comparing heads where most rows are coarse: add --data.train FILES and --model.head NAME.
data:
  unknown_below: true
model:
  backbone: ngram
  members: 1
  hidden: [128]
out: runs/heads_coarse_texts
