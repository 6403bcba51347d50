"""`shardplan verify`: runs a layout on a miniature of the model, and compares it with one plain process."""
