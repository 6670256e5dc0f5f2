"""ExecuTorch programs (`.pte` files), read and written without ExecuTorch."""
