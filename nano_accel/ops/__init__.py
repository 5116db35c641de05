"""One file for each operator: its candidates and its gradient. See docs/operators.md."""
