"""Convert ROS bags to a dataset in the GNM layout."""
