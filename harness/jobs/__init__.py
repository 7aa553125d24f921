"""The job runner, worker pools, sharding and output directories."""
