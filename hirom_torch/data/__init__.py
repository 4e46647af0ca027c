"""Reading users' files, turning rows into tensors, and writing predictions."""
