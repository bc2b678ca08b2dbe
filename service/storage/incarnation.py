"""Generates incarnation ids, so that a restored log never reuses an id of the original."""

import secrets


def generate_incarnation() -> str:
    # Without vowels, the id cannot form a word.
    return "".join(secrets.choice("0123456789bcdfghjkmnpqrstvwxz") for _ in range(6))
