"""The kernel package's own warning, in a module that imports nothing."""


class RouteWarning(UserWarning):
    """A route failed its trial on this card, so another serves."""
