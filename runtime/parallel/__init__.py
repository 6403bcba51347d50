"""Process groups, and each kind of parallelism applied to a module."""
