"""The Optax pieces that chain, each beside the stage that the optimizers share with it."""
