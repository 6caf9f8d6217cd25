from urllib.parse import urlsplit

import pytest
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from stagein.sources.s3_signature import signed_headers


@pytest.mark.parametrize("token", [None, "a/session+token="])
@pytest.mark.parametrize(
    "url",
    [
        "https://bucket.s3.example:443/a%20b/../%E6%9D%B1//x%2B",
        "http://127.0.0.1:9000/bucket/?prefix=a%2Fb&list-type=2&list=&max-keys=1000",
        "http://[::1]:8080/bucket/key",
        "https://Bucket.example/",
    ],
)
def test_a_signature_is_the_one_that_botocore_makes(url, token):
    ours = signed_headers("GET", urlsplit(url), "eu-west-3", "KEY", "se/cret", token)

    signer = S3SigV4Auth(Credentials("KEY", "se/cret", token), "s3", "eu-west-3")
    request = AWSRequest("GET", url)
    request.context["timestamp"] = ours["x-amz-date"]
    signer._modify_request_before_signing(request)
    claim = signer.string_to_sign(request, signer.canonical_request(request))
    signer._inject_signature_to_request(request, signer.signature(claim, request))

    def lowered(headers):
        return {name.lower(): value for name, value in headers.items()}

    assert lowered(ours) == lowered(request.headers)
