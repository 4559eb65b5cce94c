"""Importing this starts the watch over the whole process. Only `sitecustomize` imports it."""

from .watched_process import WatchedProcess

watched_process = WatchedProcess()
watched_process.start()
