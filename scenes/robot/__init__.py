"""Code shared by simulation and the robot. Runs on Python 3.8 with only NumPy and Pillow."""
