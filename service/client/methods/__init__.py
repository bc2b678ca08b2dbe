"""The client methods, in one mixin class for each group of API routes.

Their names and parameters are public API.
"""
