/**:
  ros__parameters:
    goal: ""  # a photo's path; or send the goal later
    time_limit_s: {{ s.time_limit_s }}  # a route adds three times its duration at max_speed_m_s
    agents: ""  # more agents for trials: "tuned=/path/to/bundle large=ws://host:8000"
    device: ""  # cpu, cuda or tensorrt; by default the fastest that suits the policy

    route: ""  # a route's directory, instead of a goal
    route_spacing_m: {{ s.route_spacing_m }}  # between images. Required for a topomap; a recording's default is 0.5
    route_first_index: {{ s.route_first_index }}  # the image at which the robot starts
    route_last_index: {{ s.route_last_index }}  # the image at which it stops; -1 is the final one
    subgoal_selection: {{ s.subgoal_selection }}  # or filter, features, vint or nomad

    # realsense-ros 4.55 and later use /camera/camera/color/. A topic may end in /compressed.
    image_topic: {{ s.image_topic }}
    camera_info_topic: {{ s.camera_info_topic }}  # "" if the camera has none
    base_frame: {{ s.base_frame }}
{% if diablo %}
    body_height: {{ s.body_height }}  # 0 to 1. The policy expects its camera {{ robot.camera_height_m }} m above the floor
    wheel_radius_m: {{ s.wheel_radius_m }}
{% else %}
    odometry_topic: {{ s.odometry_topic }}
    velocity_topic: {{ s.velocity_topic }}
    stamped_velocity: false  # true sends TwistStamped
{% endif %}

    max_speed_m_s: {{ s.max_speed_m_s }}
    max_turn_deg_s: {{ s.max_turn_deg_s }}
    max_accel_m_s2: {{ s.max_accel_m_s2 }}
    max_turn_accel_deg_s2: {{ s.max_turn_accel_deg_s2 }}

    # Longer timeouts mean later stops.
    command_timeout_s: {{ s.command_timeout_s }}
    image_timeout_s: {{ s.image_timeout_s }}
    link_timeout_s: {{ s.link_timeout_s }}  # the base's sensors, and the operator's heartbeat
    server_timeout_s: {{ s.server_timeout_s }}  # a policy server's reply to a ping
    base_lag_s: {{ s.base_lag_s }}  # raise it if a base that is slow to accelerate is reported as stalled
    allow_unattended: false  # true arms without a console's heartbeat

    # With neither a depth nor a scan topic, the robot stops only after it has hit an obstacle.
    depth_topic: ""  # such as /camera/depth/image_rect_raw
    depth_info_topic: ""  # such as /camera/depth/camera_info
    scan_topic: ""
    scan_forward_m: {{ s.scan_forward_m }}  # where the laser is, from the robot's centre
    scan_yaw_deg: {{ s.scan_yaw_deg }}
    obstacle_margin_m: {{ s.obstacle_margin_m }}
    obstacle_timeout_s: {{ s.obstacle_timeout_s }}
