"""The agent protocol, its serialization and its transports. Runs on Python 3.8 and later."""
