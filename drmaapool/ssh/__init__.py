"""Reaching a login node through the system's ``ssh``."""
