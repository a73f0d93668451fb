"""Tells a user's hooks from the library's own methods."""


def overrides(instance: object, *hooks: str) -> bool:
    """Whether any of these methods is not the library's own, on the instance or on its class."""
    for hook in hooks:
        scope = getattr(getattr(type(instance), hook), '__globals__', {})
        if hook in instance.__dict__ or not scope.get('__name__', '').startswith('bucketdata.'):
            return True
    return False
