"""The certificate authorities that we trust when we connect to a controller or a dispatcher."""

import os
import ssl
from contextlib import suppress

CLUSTER_AUTHORITIES = "/etc/arvados/ca-certificates.crt"


def client_context() -> ssl.SSLContext:
    """Like Arvados's own services, we trust a site's private authority from its usual file."""
    context = ssl.create_default_context()
    # From Python 3.13 this refuses an authority with no keyUsage, which Arvados accepts.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if not os.environ.get("SSL_CERT_FILE"):
        with suppress(OSError):
            context.load_verify_locations(CLUSTER_AUTHORITIES)
    return context
