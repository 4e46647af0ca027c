# The method at its plainest: a logistic regression per label, the masked loss, no calibration.
data:
  dataset: Enron
model:
  backbone: linear
  marginal_weight: 0
  calibrate: false
  miss_cost: 1
out: runs/enron_plain
