"""Which library an object comes from."""


def library_of(value: object) -> str:
    """The package that defines `value`, or its class.

    >>> import json
    >>> library_of(json.JSONDecoder()), library_of(json.loads), library_of(None)
    ('json', 'json', '')
    """
    return str(getattr(value, "__module__", "")).partition(".")[0]
