"""Everything that we use of other libraries beyond their documented API, one file for each.

pyproject.toml caps the versions of those that aiogpu installs. If a name goes all the same, its
use raises: none has a default.
"""
