"""stagein gets training data onto GPU nodes, whole and fast."""

__version__ = "0.1.0"
