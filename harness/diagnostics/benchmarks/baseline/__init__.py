"""The benchmark code that runs in habitat-sim's interpreter, on Python 3.9 and later."""
