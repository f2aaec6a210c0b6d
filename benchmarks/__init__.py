"""The commands behind every figure in docs/results.md. Run each as `python -m benchmarks.NAME`."""
