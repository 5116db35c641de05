"""Where a job's time goes, and how near the CPU's peak its arithmetic runs."""
