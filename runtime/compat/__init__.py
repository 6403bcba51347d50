"""Every call into a private part of torch or transformers."""
