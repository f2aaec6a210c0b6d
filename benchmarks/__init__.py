"""Speed, memory and precision. Run each as `python -m benchmarks.NAME`."""
