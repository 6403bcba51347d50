"""The loop that `shardplan run` uses: data, packing, attention, loss and metrics."""
