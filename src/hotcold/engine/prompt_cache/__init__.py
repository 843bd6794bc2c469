"""Prefixes of prompts on disk, which outlast an unload or a restart."""
