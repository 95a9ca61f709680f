"""Reads users' files: pictures, masks, tables, COCO documents and video."""
