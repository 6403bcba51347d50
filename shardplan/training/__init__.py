"""The training loop of `shardplan run`, with its objectives, kernels and metrics."""
