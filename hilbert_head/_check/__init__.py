"""What `python -m hilbert_head.check` runs."""
