# The same transformer, fine-tuned by LoRA. Needs the text extra. One epoch suits a CPU.
data:
  dataset: goemotions
model:
  backbone: sentence-transformers/all-MiniLM-L6-v2
  lora_rank: 8
  epochs: 1
  backbone_lr: 2.0e-3
  lr: 5.0e-3
  max_tokens: 64
out: runs/goemotions_lora
