# Your own texts under a frozen transformer: add --data.train FILE. Needs the text extra.
model:
  backbone: sentence-transformers/all-MiniLM-L6-v2
  freeze: true
out: runs/text_frozen
