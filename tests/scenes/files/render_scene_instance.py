"""Run in habitat-sim's interpreter: CONFIG INSTANCE OUTPUT. Saves depths at yaws 0 and 180°."""

import sys

import habitat_sim
import magnum
import numpy as np

from scenes.simulators.habitat_worker.configuration import _create_metadata

config = habitat_sim.SimulatorConfiguration()
config.scene_dataset_config_file, config.scene_id = sys.argv[1:3]
config.gpu_device_id, config.enable_physics = -1, False
camera = habitat_sim.CameraSensorSpec()
camera.uuid, camera.sensor_type = "depth", habitat_sim.SensorType.DEPTH
camera.resolution, camera.position = [224, 224], magnum.Vector3(0, 1.25, 0)
agent = habitat_sim.AgentConfiguration(sensor_specifications=[camera])
with habitat_sim.Simulator(habitat_sim.Configuration(config, [agent], _create_metadata())) as sim:
    depths_m = []
    for rotation in ([0, 0, 0, 1], [0, 1, 0, 0]):
        sim.get_agent(0).set_state(habitat_sim.AgentState(np.zeros(3), rotation))
        depths_m.append(np.array(sim.get_sensor_observations()["depth"]))
    np.save(sys.argv[3], depths_m)
