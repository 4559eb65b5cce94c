"""Importing this starts the watch over the whole process. Only `sitecustomize` imports it."""

import os

from .protocol import FOLDER_VARIABLE
from .watched_process import WatchedProcess

watched_process = WatchedProcess(os.environ[FOLDER_VARIABLE])
watched_process.start()
