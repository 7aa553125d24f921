"""The ROS nodes. They run on Python 3.8, and only ros.py imports ROS."""
