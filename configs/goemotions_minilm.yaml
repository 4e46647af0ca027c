# The same comments with a fine-tuned transformer. Needs the text extra. One epoch suits a CPU.
data:
  dataset: goemotions
model:
  backbone: sentence-transformers/all-MiniLM-L6-v2
  freeze: false
  epochs: 1
  backbone_lr: 2.0e-4
  lr: 5.0e-3
  max_tokens: 64
out: runs/goemotions_minilm
