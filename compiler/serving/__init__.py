"""Pure serving passes. `verdicts.py` judges mappings; `deployment.py` writes one into a Dynamo document."""
