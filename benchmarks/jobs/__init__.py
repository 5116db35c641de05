"""What is timed: tiny loops, everyday workloads, and jobs that go through real libraries."""
