"""Preprocessing of single images (without torch), and augmentation of batches on the device."""
