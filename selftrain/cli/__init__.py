"""The command line. Each module defines one command as its function `run`."""
