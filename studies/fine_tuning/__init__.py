"""The fine-tuning study. studies/fine-tuning.md has its method and its tables."""
