"""Threads, child processes, cancellation and retry: one implementation of each."""
