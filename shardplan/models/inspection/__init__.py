"""Turns a real model into a `ModelGraph`: its structure, and what a miniature of it shows."""
