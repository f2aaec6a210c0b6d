"""What every rule is built on. It knows of no particular rule, and imports only `_state`."""
