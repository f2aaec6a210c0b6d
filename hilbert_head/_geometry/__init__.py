"""Distances between the rows of one matrix: measuring them, bounding them and raising them."""
