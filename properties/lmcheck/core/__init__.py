"""What every layer shares: errors, dtypes, memory layouts, comparisons and results."""
