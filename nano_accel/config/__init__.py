"""Flags and settings files: one validator, and one reader."""
