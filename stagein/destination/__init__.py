"""The folder that data is staged into: its lock, work area, journal and receipt."""
