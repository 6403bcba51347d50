"""Turns conversations into text with a chat template. `turns.py` has the rule."""
