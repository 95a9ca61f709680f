"""Reads users' files: images, masks, class lists, tables, COCO files and video."""
