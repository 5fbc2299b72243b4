"""One adapter for each library whose arrays aiogpu takes. None imports its library."""
