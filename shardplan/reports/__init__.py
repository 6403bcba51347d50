"""Renders plans and diagnostics as text, JSON and HTML."""
