"""What a node may stage, when it does, and how it stands. Free of Prefect."""
