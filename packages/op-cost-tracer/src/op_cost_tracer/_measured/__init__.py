"""Profilers' traces: reading them, and setting them beside a prediction."""
