"""Edits NVIDIA Dynamo's Kubernetes deployments."""
