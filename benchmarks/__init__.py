"""Each benchmark runs as `python -m benchmarks.<name>`, and prints its figures beside their baselines."""
