"""What works on a whole model: finding its head, routing to that, and moving its state."""
