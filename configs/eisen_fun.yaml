# Yeast gene function under the FunCat tree, with the default recipe.
data:
  dataset: eisen_FUN
out: runs/eisen_fun
