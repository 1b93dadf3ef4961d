"""The transforms that lead from a file to a network's input, and from its logits to a mask."""
