# One network on n-grams for comparing heads: add --data.train FILE and --model.head NAME.
model:
  backbone: ngram
  members: 1
  hidden: [128]
out: runs/heads_texts
