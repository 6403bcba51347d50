"""Estimates a rank's peak memory by replaying a training step over the sizes of its FSDP units and activations."""
