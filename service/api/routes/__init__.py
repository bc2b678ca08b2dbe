"""Route handlers, one module per resource. `app` combines the `routes` table of each module.

A handler's docstring is its summary in the OpenAPI document.
"""
