"""Post-training quantisation: which tensors get fewer bits, and with what scales."""
