"""Which certificate authorities are trusted, for reading and for writing."""

import os
import ssl

from stagein.errors import UsageError
from stagein.sources.failures import describe

CA_VARIABLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")  # OpenSSL itself reads SSL_CERT_FILE


def named_bundle(preferred: str | None) -> str | None:
    """The file or folder of authorities that takes the place of OpenSSL's own."""
    return preferred or next(filter(None, map(os.getenv, CA_VARIABLES)), None)


def tls_context(bundle: str | None) -> ssl.SSLContext:
    try:
        if bundle and os.path.isdir(bundle):
            return ssl.create_default_context(capath=bundle)
        context = ssl.create_default_context(cafile=bundle)
    except OSError as error:
        raise UsageError(
            f"The CA bundle {bundle} cannot be read: {describe(error)}. "
            "Correct the variable that names it."
        ) from None
    if not bundle and not any(map(os.getenv, ("SSL_CERT_FILE", "SSL_CERT_DIR"))):
        import certifi  # a slim container has no authorities of its own

        context.load_verify_locations(certifi.where())
    return context
