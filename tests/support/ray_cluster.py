"""Run commands on two Ray nodes, and kill one node in the middle of each.

Usage: ray_cluster.py JSON, where JSON lists for each command a glob of its outputs and its argv.
Run it in a network namespace that has only loopback: Ray listens on every interface.
"""

import glob
import json
import os
import socket
import subprocess
import sys
import time

assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))] == []
os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_health_check_period_ms="500")
# The pool's actors have their own runtime environment, so they cannot use prestarted workers.
os.environ.update(RAY_enable_worker_prestart="0", RAY_prestart_worker_first_driver="0")

from ray.cluster_utils import Cluster  # noqa: E402

NODE = {"num_cpus": 1, "object_store_memory": 80_000_000}

cluster = Cluster(initialize_head=True, head_node_args={**NODE, "include_dashboard": False})
try:
    for pattern, *arguments in json.loads(sys.argv[1]):
        failing_node = cluster.add_node(**NODE)
        process = subprocess.Popen([sys.executable, "-m", *arguments, "--ray", cluster.address])
        while process.poll() is None and len(glob.glob(pattern)) < 2:
            time.sleep(0.02)
        print(f"units at the loss: {len(glob.glob(pattern))}", flush=True)
        cluster.remove_node(failing_node, allow_graceful=False)
        assert process.wait() == 0
finally:
    cluster.shutdown()
