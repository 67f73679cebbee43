"""The one package that relies on the internals of Trainer and TRL, and on how their versions and
the frameworks built on them differ.

tests/upstream/ pins each internal. Where one is lost, callers list a skip.
"""
