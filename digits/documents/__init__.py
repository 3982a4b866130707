"""From scanned or photographed pages to tables of values."""
