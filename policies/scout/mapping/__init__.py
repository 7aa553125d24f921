"""The scout's spatial memory. It runs on the robot, so it needs only Python 3.8 and NumPy."""
