"""Builds each family of model on the meta device."""
