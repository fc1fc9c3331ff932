"""Adds up audit trails: who was given GPUs, who held them, and what was lost."""
