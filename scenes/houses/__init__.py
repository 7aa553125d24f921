"""Procedural generation of furnished houses."""
