"""The parent process of `whynan run`."""
