"""Serving's inputs and outputs: reads a model's config.json, and writes command lines and Dynamo deployments."""
