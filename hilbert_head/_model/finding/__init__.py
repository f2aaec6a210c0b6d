"""Which leaf of a parameter tree is the head, and which of its axes holds the tokens."""
