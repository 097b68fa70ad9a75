"""TLS for FFmpeg's connections, to cameras and to the servers that video is published to."""

import ssl
from collections.abc import Collection

# FFmpeg reports it as a plain I/O error.
TLS_FAILED = "TLS failed: is its certificate trusted? See docs/reference/live.md"


def tls_options(url_flags: Collection[str]) -> dict[str, str]:
    """FFmpeg's options to check the server's certificate, unless the URL has #unverified."""
    options = {"tls_verify": "0" if "unverified" in url_flags else "1"}
    if authorities := ssl.get_default_verify_paths().cafile:
        options["ca_file"] = authorities
    return options
