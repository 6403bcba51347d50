"""Fast paths for CPU ranks."""
