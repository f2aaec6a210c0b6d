"""Training studies. `python -m studies` runs the two that keep records."""
