"""A typed config compiler for distributed PyTorch."""
