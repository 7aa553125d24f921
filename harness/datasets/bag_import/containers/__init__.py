"""Sequential readers of ROS 1, MCAP and SQLite storage files.

The readers of rosbags and mcap need an intact index or stop at the first corrupt byte. These need
no index or message definition, and resume after corrupt data.
"""
