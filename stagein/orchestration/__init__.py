"""What flows and tasks need around the work: states, submitting, and reporting to the UI."""
