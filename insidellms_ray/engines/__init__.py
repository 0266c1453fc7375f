"""Engines answer requests. They import neither ray, datasets nor pydantic."""
