"""The runs that chose the defaults of `paced`, and those that confirm them."""
