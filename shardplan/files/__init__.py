"""The file boundary: text becomes typed records here, and nowhere else."""
