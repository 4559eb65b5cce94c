"""Saves a failure as one file, and runs it again."""
