"""Carrying a running job's state to another optimizer, vocabulary or layout."""
