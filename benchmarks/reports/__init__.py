"""The stored results, and the tables and the chart that are made from them."""
