"""Speed is measured here, never in the tests. docs/performance.md has the results."""
