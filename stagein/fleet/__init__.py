"""A node's config and status, and the client and report of the fleet commands."""
