import typing

import typing_extensions

if not hasattr(typing, "override"):  # rbms expects Python 3.12
    typing.override = typing_extensions.override  # type: ignore[attr-defined]
