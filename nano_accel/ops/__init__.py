"""Other ways to compute a torch function. Each module offers them, and tuning takes the fastest."""
