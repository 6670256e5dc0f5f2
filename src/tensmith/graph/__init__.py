"""The graph IR: pure, typed tensor operations in an order in which they can run."""
