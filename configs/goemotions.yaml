# Emotions in Reddit comments, from word and character n-grams.
data:
  dataset: goemotions
out: runs/goemotions
