"""What a PyTorch user calls: `compile`, `verify` and the backend of torch.compile."""
