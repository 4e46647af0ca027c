# The same genes under the Gene Ontology, a DAG. The saved model favours recall.
data:
  dataset: eisen_GO
model:
  miss_cost: balanced
out: runs/eisen_go
