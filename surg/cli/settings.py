"""`surg settings`: the reference page of settings."""


def settings() -> None:
    """Print every key of the recipes and of search spaces, with its values and meaning."""
    from surg.settings_page import settings_page

    print(settings_page(), end="")
