"""Turns a real model into a `ModelGraph`: its structure, and how a miniature (a shrunken copy) of it behaves."""
