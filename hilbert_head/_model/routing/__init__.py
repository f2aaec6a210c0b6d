"""Sending the head to its optimizer and all else to another, by labels or in one call."""
