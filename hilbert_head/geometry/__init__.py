"""Pure JAX on one (V, d) matrix, or on one device's share of its rows."""
