"""Inspects a tokenizer and its chat templates. Nothing here imports torch."""
