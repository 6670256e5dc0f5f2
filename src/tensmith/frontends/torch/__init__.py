"""From a PyTorch model to the graph IR."""
