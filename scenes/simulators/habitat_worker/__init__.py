"""The code that imports habitat-sim. It runs in that interpreter, on Python 3.9 to 3.12."""
