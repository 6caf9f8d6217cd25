"""The deployments of a node and of the fleet commands, and example files to deploy with."""
