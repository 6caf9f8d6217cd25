"""How flows are served: a node, the fleet commands, and a demo. Also files to deploy a node."""
