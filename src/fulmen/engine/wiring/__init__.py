"""The engine's place among Lightning's hooks and tools."""
