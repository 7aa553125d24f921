<?xml version="1.0"?>
<package format="3">
  <name>navwam_robot</name>
  <version>{{ version }}</version>
  <description>An image-goal navigation policy behind a watchdog, exported by navwam-harness.</description>
  <maintainer email="you@example.com">Whoever exported this bundle</maintainer>
  <license>MIT</license>

  <buildtool_depend>ament_cmake</buildtool_depend>
  <exec_depend>rclpy</exec_depend>
  <exec_depend>launch_ros</exec_depend>
  <exec_depend>geometry_msgs</exec_depend>
  <exec_depend>nav_msgs</exec_depend>
  <exec_depend>sensor_msgs</exec_depend>
  <exec_depend>std_msgs</exec_depend>
  <exec_depend>visualization_msgs</exec_depend>
{% if diablo %}
  <exec_depend>motion_msgs</exec_depend>
{% endif %}

  <export>
    <build_type>ament_cmake</build_type>
  </export>
</package>
