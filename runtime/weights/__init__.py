"""Gives each rank its shard of every weight: loaded from files, or initialised."""
