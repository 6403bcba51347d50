"""Runs the real model on fake tensors, and counts the bytes that are alive."""
