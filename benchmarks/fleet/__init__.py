"""The parts of the fleet's benchmark: real nodes, stand-in nodes, and a simulation."""
