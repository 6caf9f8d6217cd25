#!/bin/sh
# Gives this node the feature stagein-NAME for each data set that is ready. In slurm.conf:
#
#   HealthCheckProgram=/etc/slurm/health-check.sh
#   HealthCheckInterval=60
#
# If you have a health check already, call this one from it. It never drains a node.

# slurmd gives it no PATH. Add the folder of scontrol if that is elsewhere.
export PATH=/usr/local/bin:/usr/bin:/bin

exec /opt/stagein/bin/stagein features /etc/stagein/node.toml
