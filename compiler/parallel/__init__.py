"""The mesh, and how each kind of parallelism shards the model over it."""
