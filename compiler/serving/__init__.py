"""Whether an inference engine can serve a model with a mapping, and what then fits in memory. See `verdicts.py`."""
