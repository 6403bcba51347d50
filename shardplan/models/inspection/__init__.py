"""Turns a real model into a `ModelGraph`. Only `cache` can be imported without torch."""
