"""Synthetic handwritten numbers, composed on the device from single glyphs."""
