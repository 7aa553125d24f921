cmake_minimum_required(VERSION 3.5...3.22)
project(navwam_robot NONE)
find_package(ament_cmake REQUIRED)

install(PROGRAMS scripts/supervisor scripts/policy scripts/console scripts/recorder
        DESTINATION lib/${PROJECT_NAME})
# The code stays off PYTHONPATH, where it would hide an installed navwam-harness.
install(DIRECTORY code config launch DESTINATION share/${PROJECT_NAME})
install(FILES manifest.json{% for name in graphs %} {{ name }}{% endfor %} DESTINATION share/${PROJECT_NAME})

ament_package()
