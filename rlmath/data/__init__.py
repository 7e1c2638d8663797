"""Problem sets: named, on the hub, in files, or generated. Internal."""
