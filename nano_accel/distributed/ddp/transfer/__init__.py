"""Sends the function to the workers, relays their output, and writes their results back."""
