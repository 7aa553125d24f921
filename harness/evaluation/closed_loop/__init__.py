"""Closed-loop evaluation: agents drive episodes in a simulator."""
