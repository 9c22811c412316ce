"""Numba sources. Only the build process imports them; workers load the object file that it writes."""
