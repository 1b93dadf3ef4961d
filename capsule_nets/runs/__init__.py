"""The run folder: its configs, its record, and the formats of earlier releases."""
