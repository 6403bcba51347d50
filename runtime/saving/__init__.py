"""Checkpoints and the export."""
