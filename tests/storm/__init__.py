"""Thousands of jobs under faults. The jobs themselves are the oracle, and ask only the kernel."""
