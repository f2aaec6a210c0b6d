"""The training study: is a Hilbert head better than a tuned AdamW head, and which stages matter?"""
