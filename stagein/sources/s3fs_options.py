"""Sets s3fs up to reach a store by the rules of the ranged reader, and to write to any store."""

import os
import ssl
from contextlib import closing
from typing import Any

import certifi
import fsspec
from aiobotocore.httpsession import AIOHTTPSession
from aiobotocore.session import AioSession
from botocore import UNSIGNED
from botocore.config import Config
from botocore.session import Session

from stagein.sources.client import parse_url
from stagein.sources.connections import HttpOrigin
from stagein.sources.proxies import proxy_for
from stagein.sources.retry import FEWEST_ATTEMPTS
from stagein.sources.s3_access import SKEWED, aws_errors, region_variable
from stagein.sources.tls import named_bundle, tls_context

_AWS_DOMAINS = (".amazonaws.com", ".amazonaws.com.cn", ".amazonaws.eu", ".api.aws")
_CHECKSUM_SETTINGS = ("request_checksum_calculation", "response_checksum_validation")


def s3fs_options(subject: str, requester_pays: bool) -> dict[str, Any]:
    given, region = fsspec.config.conf.get("s3", {}), region_variable()
    with aws_errors(subject):
        session, unsigned = Session(), Config(signature_version=UNSIGNED)
        is_anonymous = session.get_credentials() is None
        bundle = named_bundle(session.get_config_variable("ca_bundle"))
        profile, url = session.get_scoped_config(), given.get("endpoint_url")
        with closing(session.create_client("s3", region, endpoint_url=url, config=unsigned)) as s3:
            endpoint = HttpOrigin.of(parse_url(s3.meta.endpoint_url))

    proxy = proxy_for(*endpoint)
    config: dict[str, Any] = {"proxies": {endpoint.scheme: proxy.geturl()} if proxy else {}}
    client = {"region_name": region}
    if endpoint.scheme == "https":
        config["http_session_cls"] = _session_trusting(tls_context(bundle))
        # aiobotocore adds one file of authorities to that context, and takes no folder.
        file = bundle or os.environ.get("SSL_CERT_FILE", "")
        client["verify"] = file if os.path.isfile(file) else certifi.where()
    if not endpoint.host.endswith(_AWS_DOMAINS):
        # GCS and others refuse AWS's checksums. Without them, the signature has the body's sha256.
        for setting in _CHECKSUM_SETTINGS:
            if setting not in profile and f"AWS_{setting.upper()}" not in os.environ:
                config[setting] = "when_required"
    signing = AioSession(profile=given.get("profile"))
    signing.register("needs-retry.s3", _delay_if_skewed)
    return {
        "session": signing,
        "anon": is_anonymous,
        "requester_pays": requester_pays,
        "fixed_upload_size": True,  # R2 takes only parts of one length
        "client_kwargs": client,
        "config_kwargs": config | given.get("config_kwargs", {}),
    }


def _delay_if_skewed(response: Any, attempts: int, **_: object) -> float | None:
    """Has botocore sign a request again that sat in a queue for too long."""
    is_skewed = response and response[1].get("Error", {}).get("Code") == SKEWED
    return 0.1 if is_skewed and attempts < FEWEST_ATTEMPTS else None


def _session_trusting(context: ssl.SSLContext) -> type:
    """aiobotocore takes an SSL context only from its session class."""
    return type("TrustingSession", (AIOHTTPSession,), {"_get_ssl_context": lambda _: context})
