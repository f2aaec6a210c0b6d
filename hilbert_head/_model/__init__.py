"""What works on a whole model: finding its head, wrapping its optimizer and adapting its state."""
